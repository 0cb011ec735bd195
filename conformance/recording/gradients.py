"""Judges the parameters' gradients in one step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import median

from conformance.locate import Phase, Point
from conformance.recording import allowances as rules
from conformance.recording import findings
from conformance.recording.allowances import Allowance, Sources, largest
from conformance.recording.findings import Finding, within
from conformance.recording.frames import GRADIENT
from conformance.recording.step import Step, twin
from conformance.recording.structure import lineage, nearest


def findings_of(step: Step) -> Iterator[Finding]:
    points = [point for point in step.points(Phase.GRADIENTS) if step.readings(point)]
    if step.is_scaled and not all(all(each.finite) for point in points for each in step.readings(point)):
        return
    # Clipping scales all of them by what one of them does.
    scales = sorted(each.scale for point in points for each in step.readings(point) if all(each.norms)) or [0.0]
    common = min(scales[(len(scales) - 1) // 2], scales[len(scales) // 2], key=abs)
    step.read_again(points, math.exp(common))
    sizes: defaultdict[str, float] = defaultdict(float)
    for point in points:
        sizes[point.module] = max(sizes[point.module], step.readings(point)[0].rms)
    for point in points:
        if _saw_the_same_tokens(step, point.module):
            yield step.worst(step.readings(point), partial(_allowance, step, point, sizes[point.module]))[0]
        else:
            step.doubted.add(point)

    readings = [each for point in points for each in step.readings(point)]
    total = math.hypot(*(max(each.norms) for each in readings))
    if total and not step.is_scaled:
        unclipped = math.hypot(*(each.error * max(each.norms) for each in readings)) / total
        allowed = (
            3 * step.roundoff + 2 * unclipped + 3 * median(each.scale for each in step.backward.values() or [Sources()])
        )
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
        order, observation = step.pairing.orders[has], f"Only {'AB'[has]} has this gradient."
        frozen = [
            point
            for point in missing
            if f"{point.module}.{point.tensor.removeprefix(GRADIENT)}".lstrip(".") in step.structure.frozen[lacks]
        ]
        missing = [
            point for point in missing if _saw_the_same_tokens(step, point.module) and _ran_in_both(step, point.module)
        ]
        if frozen:
            point, observation = min(frozen, key=order.key), f"{observation} The parameter is frozen in {'AB'[lacks]}."
        elif missing:
            cut = [point for point in runs[has] if point.phase == Phase.BACKWARD and _is_cut(step, point, has)]
            point = min(cut or missing, key=order.key)
        else:
            continue
        return Finding(point, runs[has][point][0].rank, math.inf, findings.MODULE, observation)
    return None


def _is_lost(step: Step, point: Point, has: int) -> bool:
    here, there = (
        [part.print[:, -1].any() for part in step.pairing.runs[run].get(point, ())] for run in (has, 1 - has)
    )
    # A vector's gradient that is 0 on paper, such as that of a key's bias, may be 0 in one run and noise in the other.
    return any(here) and not any(there) and (not there or step.pairing.runs[has][point][0].entry.place.columns > 1)


def _is_cut(step: Step, point: Point, has: int) -> bool:
    return bool(step.readings(twin(point))) and not step.is_left_out(point.module) and _is_lost(step, point, has)


def _ran_in_both(step: Step, module: str) -> bool:
    """An expert may get no token in one run."""
    routed = [name for name in lineage(module) if name in step.routing]
    return not routed or (module in step.ran[0]) == (module in step.ran[1])


def _saw_the_same_tokens(step: Step, module: str) -> bool:
    if not step.is_left_out(module):
        return True
    choices = nearest(step.choices, module, [True])
    return not any(choices)


def _allowance(step: Step, point: Point, largest_in_module: float) -> Allowance:
    reading, module = step.readings(point)[0], point.module
    forward = nearest(step.forward, module, Sources())
    is_layer = module in step.structure.layers and module in step.backward
    # A tied weight has a second use, somewhere else.
    usual = median(each.error for each in step.backward.values() or [Sources()])
    backward = step.backward[module] if is_layer else step.backward.get("", Sources())
    sources = largest([forward._replace(error=forward.peak), backward, Sources(usual)])
    is_matrix = is_layer and reading.pair.columns > 1 and module not in step.structure.embeddings
    rule = rules.MATRIX_GRADIENT if is_matrix else rules.OTHER_GRADIENT
    # Each microbatch rounds the sum again. A sum that cancels keeps the errors of its terms.
    roundings = math.hypot(rule.roundings, math.sqrt(max(frame.microbatches for frame in step.pairing.frames) - 1))
    cancellation = largest_in_module / reading.rms if reading.rms and not is_matrix else 1.0
    allowed = rules.allowance(
        rule._replace(roundings=roundings), step.roundoff, sources, step.earlier(point), cancellation
    )
    # Every row sums the same tokens, so what is no rounding in those can scale them all.
    common = 1.5 * max(sources.error - 2 * step.roundoff, 0)
    allowed = allowed._replace(scale=math.hypot(allowed.scale, common, 0 if is_matrix else allowed.error / 4))
    if is_layer:
        return allowed
    return allowed._replace(error=allowed.error + 2 * math.sqrt(forward.error))
