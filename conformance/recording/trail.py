"""The differences of a pass so far, in order, from which a module's sources are read off.

A module's own code makes its outputs and the inputs of the modules that it calls. Its sources are all that has passed
since it was entered. Backward mirrors that.
"""

import numpy as np

from conformance.locate import Point
from conformance.recording import allowances as rules
from conformance.recording.allowances import Sources, largest
from conformance.recording.readings import Reading
from conformance.recording.structure import lineage


class Trail:
    def __init__(self, points: list[Point]) -> None:
        self._sources = np.zeros((len(points), len(Sources())))
        self.length = 0
        self._entered: dict[str, tuple[int, int]] = {}
        self._readings: list[Reading] = []

    def enter(self, point: Point) -> None:
        if point.module not in self._entered or self._entered[point.module][0] != point.call:
            self._entered[point.module] = point.call, self.length

    def add(self, readings: list[Reading]) -> None:
        self._sources[self.length] = largest(map(rules.as_source, readings))
        self._readings.append(readings[0])
        self.length += 1

    def readings(self, module: str) -> list[Reading]:
        return self._readings[self._start(module) :]

    def has_inputs_of(self, module: str) -> bool:
        return self._entered.get(module, (0, self.length))[1] < self.length

    def since(self, module: str) -> Sources:
        return Sources(*self._sources[self._start(module) : self.length].max(0, initial=0).tolist())

    def hands_on(self, module: str, reading: Reading) -> Sources | None:
        """What came just before, if in one of the runs that is the very same tensor."""
        if self._start(module) < self.length:
            last = self._readings[-1]
            if any(map(np.array_equal, last.pair.sums, reading.pair.sums)):
                return Sources(*self._sources[self.length - 1].tolist())
        return None

    def _start(self, module: str) -> int:
        """Where nothing that it was given could be compared, its parent's sources stand in."""
        return next((self._entered[name][1] for name in lineage(module) if name and self.has_inputs_of(name)), 0)
