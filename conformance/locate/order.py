"""The order of a step's points over all ranks, as they ran, and which of several suspects is the cause."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from conformance.locate.difference import Difference
from conformance.locate.points import INPUT, OUTPUT_GRADIENT, Phase, Point

# A pipeline stage, and its points on one rank.
Ran = tuple[int, Sequence[Point]]


class Suspect(NamedTuple):
    point: Point
    rank: int
    # From what it is compared with. Above 1, it differs.
    distance: float


class Order:
    """Built from every rank's `Taps.sequences()`, in the order of the ranks."""

    def __init__(self, sequences: Iterable[Ran]) -> None:
        stages: defaultdict[int, list[Sequence[Point]]] = defaultdict(list)
        for stage, points in sequences:
            stages[stage].append(points)
        self._position: dict[Point, int] = {}
        for phase in (Phase.DATA, Phase.FORWARD, Phase.BACKWARD):
            direction = -1 if phase == Phase.BACKWARD else 1
            for stage in sorted(stages)[::direction]:
                own = ([point for point in points if point.phase == phase] for points in stages[stage][::direction])
                for point in _merged(own):
                    self._position.setdefault(point, len(self._position))
        # Where each module that ran first ended, so that a parent comes after its children.
        self._ended: dict[str, int] = {}
        for point, position in self._position.items():
            if point.phase <= Phase.FORWARD and not point.call:
                self._ended[point.module] = position

    def key(self, point: Point) -> tuple[int, float]:
        """Less is earlier. Weights come as forward uses them, and their gradients and updates in reverse."""
        if point in self._position:
            return point.phase, self._position[point]
        position = self._ended.get(self._that_ran(point.module), math.inf)
        return point.phase, position if point.phase <= Phase.FORWARD else -position

    def first(self, suspects: Iterable[Suspect]) -> Suspect | None:
        """All that is later may have inherited its error. At one point, the rank where it is largest is the origin."""
        differing = (suspect for suspect in suspects if not suspect.distance <= 1)
        return min(differing, key=lambda each: (self.key(each.point), -each.distance, each.rank), default=None)

    def culprit(self, point: Point) -> str:
        """Whose code made the tensor: what is handed to a module was made by its caller."""
        if point.phase != Phase.DATA and point.kind in (INPUT, OUTPUT_GRADIENT):
            return self._that_ran(point.module.rpartition(".")[0])
        return point.module

    def difference(self, suspect: Suspect, message: str, step: int) -> Difference:
        point, module = suspect.point, self.culprit(suspect.point)
        tensor = point.tensor if module == point.module else f"{point.tensor} of {point.module}"
        return Difference(message, step, suspect.rank, module, tensor)

    def _that_ran(self, module: str) -> str:
        """The module or its nearest parent, since nothing calls a `ModuleList`."""
        while module and module not in self._ended:
            module = module.rpartition(".")[0]
        return module


def _merged(sequences: Iterable[list[Point]]) -> list[Point]:
    """What only a later rank ran, such as its own experts, goes before the next point that an earlier one ran too."""
    merged: list[Point] = []
    for points in sequences:
        known, pending = set(merged), list[Point]()
        before: dict[Point, list[Point]] = {}
        for point in points:
            if point in known:
                before[point], pending = pending, []
            else:
                pending.append(point)
        merged = [each for point in merged for each in (*before.get(point, ()), point)] + pending
    return merged
