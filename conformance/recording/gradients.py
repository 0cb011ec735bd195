"""Judges the parameters' gradients in one step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import median, median_low

from conformance.locate import INPUT, INPUT_GRADIENT, OUTPUT, Phase, Point
from conformance.recording import allowances as rules
from conformance.recording import findings
from conformance.recording.allowances import Allowance, Sources, largest
from conformance.recording.findings import Finding, within
from conformance.recording.frames import GRADIENT
from conformance.recording.readings import DEVIATION
from conformance.recording.step import Step, twin
from conformance.recording.structure import lineage, nearest, parent


def findings_of(step: Step) -> Iterator[Finding]:
    points = [point for point in step.points(Phase.GRADIENTS) if step.readings(point)]
    if step.is_scaled and not all(all(each.finite) for point in points for each in step.readings(point)):
        return
    # Clipping scales all of them by what one of them does.
    scales = sorted(each.scale for point in points for each in step.readings(point) if all(each.norms)) or [0.0]
    common = min(scales[(len(scales) - 1) // 2], scales[len(scales) // 2], key=abs)
    step.read_again(points, math.exp(common))
    cancellations = _cancellations(step, points)
    usual = median(each.error for each in step.backward.values())
    # One heavy token that flips in a late layer scales the gradients of all before it, which passes for clipping to
    # those after it. They share that token, so the common factor is no surer than any one of them.
    unsure = rules.STANDARD_ERRORS * DEVIATION * median_low(abs(scale - common) for scale in scales)
    # Their spread does not show what they all share, which is the part of their usual error that lies along them.
    if step.routing:
        unsure = math.hypot(unsure, rules.GRADIENT_ALONG * usual)
    for point in points:
        if _saw_the_same_tokens(step, point.module):
            allowance = partial(_allowance, step, point, cancellations[point], Sources(usual, unsure))
            yield step.worst(step.readings(point), allowance)[0]
        else:
            step.doubted.add(point)

    readings = [each for point in points for each in step.readings(point)]
    total = math.hypot(*(max(each.norms) for each in readings))
    if total and not step.is_scaled:
        unclipped = math.hypot(*(each.error * max(each.norms) for each in readings)) / total
        allowed = 3 * step.roundoff + 2 * unclipped + 3 * median(each.scale for each in step.backward.values())
        observation = f"All gradients of B are {math.exp(common):.6g} times A's, and {within(allowed)}."
        point = Point(Phase.GRADIENTS, "", "gradients of all parameters")
        yield Finding(point, readings[0].pair.rank(), abs(common) / allowed, findings.GRADIENT_SCALE, observation)


def lost(step: Step) -> Finding | None:
    """Where a gradient that one run has stops in the other."""
    runs = step.pairing.runs
    for has, lacks in ((0, 1), (1, 0)):
        missing = [
            point
            for point in runs[has]
            if point.phase == Phase.GRADIENTS
            and _is_lost(step, point, has)
            and step.readings(Point(Phase.WEIGHTS, point.module, point.tensor.removeprefix(GRADIENT)))
        ]
        order = step.pairing.orders[has]
        frozen = [
            point
            for point in missing
            if f"{point.module}.{point.tensor.removeprefix(GRADIENT)}".lstrip(".") in step.structure.frozen[lacks]
        ]
        missing = [
            point for point in missing if _saw_the_same_tokens(step, point.module) and _ran_in_both(step, point.module)
        ]
        if frozen:
            return _only(step, min(frozen, key=order.key), has, f": the parameter is frozen in {'AB'[lacks]}")
        if missing:
            cut = [point for point in runs[has] if point.phase == Phase.BACKWARD and _is_cut(step, point, has)]
            ends = [twin(point) for point in cut if _detaches(step, twin(point), lacks)]
            if ends:
                return _only(step, min(ends, key=order.key), has)._replace(
                    observation=f"It is detached in {'AB'[lacks]}."
                )
            return _only(step, min(cut or missing, key=order.key), has)
    return None


def cut_before(step: Step, finding: Finding) -> Finding | None:
    """A module that passes no gradient back, inside the one whose gradient was found to differ."""
    outer = step.order.culprit(finding.point)
    for has, (run, order) in enumerate(zip(step.pairing.runs, step.pairing.orders, strict=True)):
        for point in sorted((point for point in run if point.tensor == INPUT_GRADIENT), key=order.key):
            is_inside = parent(point.module) == outer and order.key(point) < order.key(finding.point)
            if is_inside and _is_cut(step, point, has):
                return _only(step, point, has)
    return None


def _only(step: Step, point: Point, has: int, more: str = "") -> Finding:
    rank = step.pairing.runs[has][point][0].rank
    return Finding(point, rank, math.inf, findings.MODULE, f"Only {'AB'[has]} has this gradient{more}.")


def _is_lost(step: Step, point: Point, has: int) -> bool:
    here, there = (
        [part.print[:, -1].any() for part in step.pairing.runs[run].get(point, ())] for run in (has, 1 - has)
    )
    # A vector's gradient that is 0 on paper, such as that of a key's bias, may be 0 in one run and noise in the other.
    return any(here) and not any(there) and (not there or step.pairing.runs[has][point][0].entry.place.columns > 1)


def _is_cut(step: Step, point: Point, has: int) -> bool:
    return bool(step.readings(twin(point))) and not step.is_left_out(point.module) and _is_lost(step, point, has)


def _detaches(step: Step, point: Point, run: int) -> bool:
    """Whether it is an output that takes no gradient, of a module whose input does."""
    given, made = (step.pairing.runs[run].get(each) for each in (point._replace(tensor=INPUT), point))
    return bool(point.kind == OUTPUT and given and made and given[0].entry.place.tracked > made[0].entry.place.tracked)


def _ran_in_both(step: Step, module: str) -> bool:
    """An expert may get no token in one run."""
    routed = [name for name in lineage(module) if name in step.routing]
    return not routed or (module in step.ran[0]) == (module in step.ran[1])


def _saw_the_same_tokens(step: Step, module: str) -> bool:
    if not step.is_left_out(module):
        return True
    choices = nearest(step.choices, module, [True])
    return not any(choices)


def _cancellations(step: Step, points: list[Point]) -> dict[Point, float]:
    """How much smaller each sum is than its terms suggest, whose errors it keeps. A key's bias is 0 on paper."""
    sizes: defaultdict[str, float] = defaultdict(float)
    ratios = {}
    for point in points:
        reading = step.readings(point)[0]
        sizes[point.module] = max(sizes[point.module], reading.rms)
        given, incoming = (step.operands.get((phase, point.module)) for phase in (Phase.FORWARD, Phase.BACKWARD))
        if given and incoming and reading.rms and point.module in step.structure.layers:
            terms = max(incoming[0].norms) / math.sqrt(incoming[0].pair.columns)
            ratios[point] = terms * (given[0].rms if reading.pair.columns > 1 else 1) / reading.rms
    # Clipping and averaging have scaled them all by a factor that nobody told us.
    usual = median(ratios.values()) if ratios else 0
    found = {point: max(ratios.get(point, 0) / (usual or math.inf), 1) for point in points}
    for point in points:
        if (reading := step.readings(point)[0]).pair.columns == 1 and reading.rms:
            found[point] = max(found[point], sizes[point.module] / reading.rms)
    return found


def _allowance(step: Step, point: Point, cancellation: float, usual: Sources) -> Allowance:
    reading, module, structure = step.readings(point)[0], point.module, step.structure
    given, incoming = (step.operands.get((phase, module), []) for phase in (Phase.FORWARD, Phase.BACKWARD))
    forward = largest(map(rules.as_source, given)) if given else nearest(step.forward, module, Sources())
    is_layer = module in structure.layers and bool(incoming)
    is_matrix = is_layer and reading.pair.columns > 1 and module not in structure.embeddings
    # Experts' gradients of their inputs jump with each flip, and are no factor of their weights' gradients.
    is_experts = module in structure.experts and bool(incoming)
    if not is_layer:
        forward = nearest(step.forward, module, Sources())
    if is_layer or is_experts:
        backward = largest(map(rules.as_source, incoming))
    else:
        backward = nearest(step.backward, module, Sources())
    # An embedding may be tied to a layer far away.
    sources = largest(
        [forward._replace(error=forward.peak), backward, Sources(0 if is_matrix or is_experts else usual.error)]
    )
    rule = rules.MATRIX_GRADIENT if is_matrix else rules.OTHER_GRADIENT
    # Each microbatch and rank rounds the sum again.
    terms = max(frame.microbatches for frame in step.pairing.frames) * max(step.pairing.ranks)
    rule = rule._replace(roundings=math.hypot(rule.roundings, math.sqrt(terms - 1) / 2))
    allowed = step.allowance(point, rule, sources, cancellation)
    along = rules.GRADIENT_ALONG * sources.error
    # One token that jumps can scale all rows.
    jumps = 2 * max(sources.jumps - 2 * step.roundoff, 0)
    # A saturated router learns from its one least certain token, so all of its error may be one of scale.
    is_router = parent(module) in step.routing and not is_experts
    own = 0 if is_matrix else allowed.error if is_router else allowed.error / 4
    scale = math.hypot(allowed.scale, along, jumps, usual.scale, own)
    allowed = allowed._replace(error=math.hypot(allowed.error, usual.scale), scale=scale)
    is_smooth = bool(incoming) and module in structure.smooth
    return allowed if is_smooth else allowed._replace(error=allowed.error + 2 * math.sqrt(forward.error))
