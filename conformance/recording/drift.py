"""How far the weights of two runs lie apart, as a source of the differences in their modules' results."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import median

from conformance.locate import OUTPUT
from conformance.recording import allowances as rules
from conformance.recording.allowances import Sources, largest
from conformance.recording.readings import Reading
from conformance.recording.structure import lineage


class Drift:
    def __init__(
        self, weights: Iterable[Reading] = (), ran: Collection[str] = (), routing: Collection[str] = ()
    ) -> None:
        """The weights of a module that never `ran` count for the nearest around it that did."""
        self._routing = routing
        self._own: defaultdict[str, list[Reading]] = defaultdict(list)
        self._bias: defaultdict[str, float] = defaultdict(float)
        self._weights: dict[str, Reading] = {}
        for reading in weights:
            point = reading.pair.point
            user = next((name for name in lineage(point.module) if name in ran), "")
            if point.tensor.endswith("bias"):
                self._bias[user] = max(self._bias[user], rules.as_source(reading).error * reading.rms)
            else:
                self._own[user].append(reading)
                self._weights[point.module] = reading
        # For weights that are tied, or used from outside their module.
        self._usual = median([each.error for each in self._weights.values() if each.pair.columns > 1] or [0.0])
        self.has_drifted = any(each.error > rules.EXACT for each in self._weights.values())

    def of(self, module: str) -> Sources:
        own = self._own.get(module, [])
        upper = largest([*map(rules.as_source, own), Sources(self._usual)])
        error = max([self._usual, *(each.error for each in own)])
        # An expert's drift, or any beyond the usual, comes from a few tokens, and lies along those.
        is_expert = any(name in self._routing for name in list(lineage(module))[1:])
        excess = error if is_expert else error - self._usual
        scale = max(upper.scale, rules.WEIGHT_SCALE_GAIN * error) + rules.WEIGHT_GAIN * excess
        return Sources(rules.WEIGHT_GAIN * upper.error, scale, rules.WEIGHT_GAIN * upper.error)

    def of_bias(self, module: str, output_rms: float) -> Sources:
        """A bias starts at 0, so its own size says nothing."""
        share = self._bias.get(module, 0) / output_rms if output_rms else 0.0
        return Sources(share, share, share)

    def cancellation(self, module: str, operands: list[Reading], result: Reading) -> float:
        """How much smaller a product is than one with an operand of random direction, as its errors are."""
        if module not in self._weights or not operands or not result.rms:
            return 1.0
        weight, operand = self._weights[module], operands[0]
        if "float" not in operand.pair.dtypes[0]:
            return 1.0
        if weight.pair.columns == 1:
            # A norm's gains may damp the very channels that carry its input.
            return max(1.0, weight.rms / result.rms) if result.pair.point.kind == OUTPUT else 1.0
        depth = min(operand.pair.columns, weight.pair.elements / result.pair.columns)
        return max(1.0, operand.rms * weight.rms * math.sqrt(depth) / result.rms)
