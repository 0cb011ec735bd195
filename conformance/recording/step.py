"""One step of two runs, with what each phase of its comparison learns for the later ones."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from conformance.locate import OUTPUT, Phase, Point
from conformance.recording import allowances as rules
from conformance.recording.allowances import Allowance, Rule, Sources
from conformance.recording.drift import Drift
from conformance.recording.findings import MODULE, Finding, judged
from conformance.recording.pairing import Pairing
from conformance.recording.readings import Reading, read
from conformance.recording.structure import Structure, lineage


@dataclass
class Memory:
    """What the steps before have shown."""

    weights: Drift = field(default_factory=Drift)
    differences: dict[Point, Sources] = field(default_factory=dict)
    # Kinds of tensors of which one had the same bits in both runs.
    exact: set[tuple[str, str]] = field(default_factory=set)


class Step:
    def __init__(self, pairing: Pairing, structure: Structure, memory: Memory) -> None:
        self.pairing, self.structure, self.weights, self._memory = pairing, structure, memory.weights, memory
        # That of the run with fewer ranks, whose points need no merging.
        self.order = pairing.orders[pairing.ranks[1] < pairing.ranks[0]]
        formats = {name for frame in pairing.frames for name in frame.arithmetic}
        dtypes = {entry.place.dtype for frame in pairing.frames for entry in frame.entries if entry.place.point.kind}
        self.roundoff = rules.roundoff(formats | dtypes)
        self.has_tf32, self.is_scaled = "tf32" in formats, any(frame.scaled for frame in pairing.frames)
        self._readings: dict[Point, list[Reading]] = {}
        self.read_again(list(pairing.pairs), 1.0)

        self.ran = [
            {point.module for point, parts in run.items() if point.kind and parts[0].entry.elements}
            for run in pairing.runs
        ]
        # Modules that got other tokens in the two runs, and tensors that differ by convention.
        self.left_out: set[str] = set()
        self.doubted: set[Point] = set()
        self.routing = set(structure.routing)
        # By the module around them, whether each tensor of whole numbers differs, such as a router's choices.
        self.choices: defaultdict[str, list[bool]] = defaultdict(list)
        # The largest differences within each module.
        self.forward: dict[str, Sources] = {}
        self.backward: dict[str, Sources] = {}
        self.sharpnesses: dict[str, float] = {}
        self.pointwise: set[str] = set()
        # Of each layer: its first input, and the gradient of its output.
        self.operands: dict[tuple[Phase, str], list[Reading]] = {}
        self.resolutions: list[float] = []

    def points(self, *phases: Phase) -> list[Point]:
        common = (*self.pairing.pairs, *self.pairing.unlike)
        return sorted(
            (point for point in common if point.phase in phases), key=lambda each: (self.order.key(each), each)
        )

    def position(self, point: Point) -> tuple[int, float]:
        """In the order of a run that has it."""
        order = self.order if point in self.pairing.pairs else self.pairing.orders[point in self.pairing.runs[1]]
        return order.key(point)

    def readings(self, point: Point) -> list[Reading]:
        """One for each rank or replica. What is not finite in either run, such as a mask, cannot be compared."""
        return self._readings.get(point, [])

    def read_again(self, points: list[Point], factor: float) -> None:
        if factor == 1 and self._readings:
            return
        self._readings |= {point: [] for point in points}
        for reading in read([pair for point in points for pair in self.pairing.pairs.get(point, ())], factor):
            if any(reading.finite):
                self._readings[reading.pair.point].append(reading)

    def note_weights(self, phase: Phase) -> None:
        if weights := [each for point in self.points(phase) for each in self.readings(point)]:
            self._memory.weights = self.weights = Drift(weights, self.ran[0] & self.ran[1], self.routing)

    def worst(self, readings: list[Reading], allowance: Callable[[], Allowance]) -> tuple[Finding, Reading]:
        if all(not each.error and all(each.finite) for each in readings):
            self._memory.exact.add(_like(readings[0].pair.point))
            return Finding(readings[0].pair.point, 0, 0.0, MODULE, ""), readings[0]
        allowed = allowance()
        if readings[0].pair.point.kind == OUTPUT:
            self.resolutions.append(min(rules.shares(readings[0], allowed).allowed_scale, 1))
        return max(((judged(each, allowed), each) for each in readings), key=lambda each: each[0].share)

    def allowance(self, point: Point, rule: Rule, sources: Sources, amplification: float = 1.0) -> Allowance:
        earlier = Sources() if rule is rules.HANDED_ON else self.earlier(point)
        # Where its like gave the same bits in both runs, the runs use the same code for it.
        if self.is_same_code(point, sources):
            rule = rules.HANDED_ON
        gain = rule.gain * (rules.DRIFT_GAIN if self.weights.has_drifted and rule is not rules.HANDED_ON else 1)
        error = amplification * math.hypot(rule.roundings * self.roundoff, gain * sources.error)
        scale = math.hypot(rules.SCALE_ROUNDINGS * self.roundoff, rule.scale_gain * sources.scale)
        if point.phase >= Phase.BACKWARD and self.weights.has_drifted:
            scale = math.hypot(scale, rules.GRADIENT_DRIFT_ALONG * sources.error)
        limits = max(error, rules.GROWTH * earlier.error), max(scale, rules.SCALE_GROWTH * earlier.scale)
        return Allowance(*limits, self.weights.has_drifted)

    def is_same_code(self, point: Point, sources: Sources) -> bool:
        """Attention does not count, since a model may pick its kernel layer by layer."""
        if sources.error or point.kind is None or self.order.culprit(point) in self.structure.attending:
            return False
        return _like(point) in self._memory.exact

    def earlier(self, point: Point) -> Sources:
        return self._memory.differences.get(point, Sources())

    def as_earlier(self) -> dict[Point, Sources]:
        """One step's scale may be small by chance, so that of the steps before and of the other tensors counts too."""
        now = {
            point: Sources(max(each.error for each in readings), max(abs(each.scale) for each in readings))
            for point, readings in self._readings.items()
            if self._was_judged(point)
        }
        usual = {
            phase: median([own.scale for point, own in now.items() if point.phase == phase] or [0]) for phase in Phase
        }
        return {
            point: Sources(own.error, max(own.scale, 2 * usual[point.phase], rules.MEMORY * self.earlier(point).scale))
            for point, own in now.items()
        }

    def is_left_out(self, module: str) -> bool:
        return bool(self.left_out) and not self.left_out.isdisjoint(lineage(module))

    def is_placed(self, point: Point) -> bool:
        return self.pairing.by_rank or all(run[point][0].entry.place.shape is not None for run in self.pairing.runs)

    def sharpness(self, module: str, before: list[Reading]) -> float:
        """A softmax multiplies errors by the size of its scores, which is that of the queries times the keys'."""
        if module in self.structure.parents:
            layers = self.structure.layers
            before = [each for each in before if each.pair.point.kind == OUTPUT and each.pair.point.module in layers]
        sizes = [each.rms for each in before if "mask" not in each.pair.point.tensor]
        self.sharpnesses[module] = max(self.sharpnesses.get(module, 1), min(max(sizes, default=1) ** 2, rules.SHARPEST))
        return self.sharpnesses[module]

    def drew_differently(self, point: Point, maker: str) -> bool:
        """Whether the code that made this point drew random numbers, and not the same ones in both runs."""
        draws = []
        for run, order in zip(self.pairing.runs, self.pairing.orders, strict=True):
            earlier = [each for each in run if each.phase == Phase.FORWARD and order.key(each) <= order.key(point)]
            own = []
            for each in sorted(earlier, key=order.key, reverse=True):
                if each != point and self._was_judged(each):
                    break
                own += [part.entry.random for part in run[each] if part.entry.random]
            draws.append(own)
        return any(draws) and (draws[0] != draws[1] or maker in self.structure.dropping)

    def _was_judged(self, point: Point) -> bool:
        return bool(self.readings(point)) and point not in self.doubted and not self.is_left_out(point.module)


def _like(point: Point) -> tuple[str, str]:
    """The same for each layer of a stack."""
    return re.sub(r"\d+(?=\.)", "", point.module), point.tensor


def twin(gradient: Point) -> Point:
    """The tensor that it is the gradient of."""
    return gradient._replace(phase=Phase.FORWARD, tensor=gradient.tensor.removeprefix("gradient of the "))
