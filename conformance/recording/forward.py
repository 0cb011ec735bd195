"""Judges the data of one step, and each tensor of its forward pass against what its maker had to work with."""

import math
from collections.abc import Iterator
from functools import partial

from conformance.locate import INPUT, OUTPUT, Phase, Point
from conformance.recording import allowances as rules
from conformance.recording import findings
from conformance.recording.allowances import Allowance, Sources, largest
from conformance.recording.findings import Finding, judged
from conformance.recording.pairing import is_float
from conformance.recording.readings import Reading
from conformance.recording.step import Step
from conformance.recording.structure import lineage, nearest, parent
from conformance.recording.trail import Trail


def data(step: Step) -> Iterator[Finding]:
    for point in step.points(Phase.DATA):
        if (
            point.tensor == INPUT
            and point in step.pairing.unlike
            and step.is_placed(point)
            and not step.pairing.is_repeated(point)
        ):
            yield Finding(point, 0, math.inf, findings.DATA, "Its shape differs.")
        yield from (judged(each, _exactly(each), findings.DATA) for each in step.readings(point))


def nonfinite(step: Step) -> Iterator[Finding]:
    readings = (each for point in step.points(Phase.FORWARD) if point.tensor == OUTPUT for each in step.readings(point))
    return (judged(each, Allowance(math.inf, math.inf)) for each in readings if not all(each.finite))


class Forward:
    def __init__(self, step: Step) -> None:
        self._step, self._structure = step, step.structure
        self._points = step.points(Phase.DATA, Phase.FORWARD)
        self._trail = Trail(self._points)
        # Differences that may be conventions, such as another order of experts or a mask's other form.
        self._doubts: list[tuple[Finding, Reading]] = []
        # Blocks whose router has just made the same choices in both runs.
        self._unflipped: set[str] = set()
        # The choices that each block's router has just made, token by token.
        self._choices: dict[str, list[Reading]] = {}

    def findings(self) -> Iterator[Finding]:
        step = self._step
        for point in self._points:
            if step.is_left_out(point.module):
                continue
            if point.kind == INPUT:
                # Without its main input, such as a fused norm's, the others would pass for all its sources.
                if step.readings(point._replace(tensor=INPUT)):
                    self._trail.enter(point)
                self._unflipped.discard(point.module)
                self._choices.pop(point.module, None)
            maker, readings = step.order.culprit(point), step.readings(point)
            if not readings:
                self._not_comparable(point, maker)
                continue
            if point.phase == Phase.FORWARD:
                if (finding := self._judge(point, maker, readings)) is None:
                    step.doubted.add(point)
                    continue
                yield finding
            if is_float(readings[0].pair.dtypes[0]):
                self._trail.add(readings)
                if point.tensor == INPUT:
                    step.operands.setdefault((Phase.FORWARD, point.module), []).extend(readings)
            if point.kind == OUTPUT:
                step.forward[point.module] = largest([step.forward.get(point.module, Sources()), self._sources(maker)])
                self._doubts = [each for each in self._doubts if not _lies_in(each[0].point.module, point.module)]
        yield from (finding for finding, _ in self._doubts)

    def _not_comparable(self, point: Point, maker: str) -> None:
        step = self._step
        is_routed = point.phase == Phase.FORWARD and point.tensor == INPUT and point in step.pairing.unlike
        if is_routed and (step.pairing.by_rank or maker in self._structure.routing):
            step.left_out.add(point.module)
            step.routing.add(maker)

    def _judge(self, point: Point, maker: str, readings: list[Reading]) -> Finding | None:
        """None for a difference that counts only if it reaches the output of the module around it."""
        step = self._step
        if not is_float(readings[0].pair.dtypes[0]):
            step.choices[parent(point.module)].append(any(each.error > rules.EXACT for each in readings))
            self._note_choices(point, readings)
        finding, reading = step.worst(readings, partial(self._allowance, point, maker, readings[0]))
        if finding.share <= 1:
            return finding
        if step.drew_differently(point, maker) and reading.error > rules.LEAST_DROPOUT_ERROR:
            return finding._replace(cause=findings.DROPOUT)
        if self._may_be_convention(point, maker, reading):
            if point.tensor == INPUT:
                step.left_out.add(point.module)
            # Routed tokens have no order, and any fault in them is the same module's.
            if point.kind == OUTPUT or maker not in step.routing:
                self._doubts.append((finding, reading))
            return None
        # Another order of the same values scales nothing.
        causes = (doubt for doubt, its in self._doubts if not (rules.is_scaled(reading) and _is_reordered(its)))
        return next(causes, finding)

    def _note_choices(self, point: Point, readings: list[Reading]) -> None:
        pair = readings[0].pair
        if point.kind != OUTPUT or point.module not in self._structure.routers:
            return
        if not pair.is_unsigned:
            self._choices.setdefault(parent(point.module), []).extend(readings)
        elif pair.columns > 1:
            # Across layouts routed tokens are summed, so that room for a few flips would be room for anything.
            flips = rules.FLIPS_PER_ERROR * (self._sources(point.module).error + self._step.roundoff)
            # Two flips may undo each other in one bucket.
            is_telling = flips * pair.rows < rules.UNSEEN_FLIPS * readings[0].buckets
            if is_telling and not any(each.error for each in readings):
                self._unflipped.add(parent(point.module))

    def _may_be_convention(self, point: Point, maker: str, reading: Reading) -> bool:
        is_rebuilt = point.module in self._structure.rebuilt
        if not point.module or (point.kind == OUTPUT and maker in self._structure.layers and not is_rebuilt):
            return False
        is_primary = point.tensor in (INPUT, OUTPUT)
        if not all(reading.finite):
            return not is_primary
        if maker in (self._step.routing if point.kind == INPUT else self._structure.routers):
            return reading.error > rules.GROSS or not rules.is_scaled(reading)
        is_rebuilt &= not rules.is_scaled(reading)
        is_reordered = point.kind == INPUT and _is_reordered(reading)
        return reading.error > rules.GROSS and (not is_primary or is_reordered or is_rebuilt)

    def _sources(self, maker: str) -> Sources:
        given, weights = self._trail.since(maker), self._step.weights.of(maker)
        # In a product, the errors of scale add up.
        return largest([given, weights])._replace(scale=given.scale + weights.scale)

    def _allowance(self, point: Point, maker: str, reading: Reading) -> Allowance:
        step, structure = self._step, self._structure
        sources, before = self._sources(maker), self._trail.readings(maker)
        if maker in structure.parents and (last := self._trail.hands_on(maker, reading)):
            return step.allowance(point, rules.HANDED_ON, last)
        sources = largest([sources, step.weights.of_bias(maker, reading.rms)])
        if maker in structure.layers and (self._trail.has_inputs_of(maker) or not before):
            product = rules.LOPSIDED_PRODUCT if rules.is_lopsided(reading) else rules.PRODUCT
            rule = rules.POINTWISE if maker in structure.norms or maker in structure.convolutions else product
            amplification = step.weights.cancellation(maker, before[:1], reading)
        elif self._is_pointwise(point, maker, reading, before):
            rule, amplification = rules.POINTWISE, 1.0
            step.pointwise |= {maker} & structure.pointwise
        else:
            rule, amplification = rules.CODE, step.sharpness(maker, before)
        allowed = step.allowance(point, rule, sources, amplification)
        may_flip = maker in step.routing and self._unflipped.isdisjoint(lineage(maker))
        # One flip shifts all the tokens that an expert is given.
        may_flip &= point.tensor != INPUT and not step.is_same_code(point, sources)
        if is_choice := not is_float(reading.pair.dtypes[0]):
            # Indices have no scale: each flip changes their norm.
            allowed = allowed._replace(scale=math.inf)
        if may_flip or is_choice:
            return allowed.with_flips(sources.error + step.roundoff, reading, self._flips_seen(maker, reading))
        return allowed

    def _flips_seen(self, maker: str, reading: Reading) -> float:
        """A flip excuses its own token alone."""
        choices = [] if maker in self._structure.routers else nearest(self._choices, maker, [])
        if not choices or choices[0].pair.rows != reading.pair.rows:
            return math.inf
        return max(map(rules.flipped, choices))

    def _is_pointwise(self, point: Point, maker: str, reading: Reading, before: list[Reading]) -> bool:
        if not before or before[-1].pair.elements != reading.pair.elements:
            return False
        if maker in self._structure.pointwise:
            return len(before) == 1
        return (
            point.kind == before[-1].pair.point.kind == OUTPUT
            and maker not in self._structure.attending
            and maker not in self._step.routing
        )


def _is_reordered(reading: Reading) -> bool:
    return math.isclose(*reading.norms, rel_tol=0.01) or not is_float(reading.pair.dtypes[0])


def _exactly(reading: Reading) -> Allowance:
    allowed = rules.roundoff(reading.pair.dtypes) if is_float(reading.pair.dtypes[0]) else rules.EXACT
    return Allowance(allowed, math.inf)


def _lies_in(module: str, outer: str) -> bool:
    return module != outer and outer in lineage(module)
