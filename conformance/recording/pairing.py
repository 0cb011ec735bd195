"""Sets the fingerprints of one step of two runs side by side: rank by rank, or summed to whole tensors."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conformance.locate import INPUT, Order, Phase, Point
from conformance.recording import blame
from conformance.recording.frames import OWN, WHOLE, Entry, Frame, Prints, shrunk, size_of

Values = NDArray[np.float64]

_BATCH = Point(Phase.DATA, "", INPUT)


class Part(NamedTuple):
    rank: int
    entry: Entry
    print: Prints


@dataclass(frozen=True)
class Pair:
    """One tensor of each run, as its parts and as their sum, [projections + 1, buckets]."""

    point: Point
    parts: tuple[list[Part], list[Part]]
    sums: tuple[Values, Values]
    # Whether samples were summed without signs.
    is_unsigned: bool = False

    @cached_property
    def elements(self) -> int:
        return min(sum(part.entry.elements for part in parts) for parts in self.parts)

    @cached_property
    def columns(self) -> int:
        return max(1, *(parts[0].entry.place.columns for parts in self.parts))

    @property
    def rows(self) -> float:
        return self.elements / self.columns

    @property
    def dtypes(self) -> list[str]:
        return [parts[0].entry.place.dtype for parts in self.parts]

    @property
    def is_partial(self) -> bool:
        """Then its squares are those of the terms, not of their sum."""
        return any(len(parts) > 1 and parts[0].entry.place.partial for parts in self.parts)

    def rank(self) -> int:
        """Whose part accounts best for the difference. Of the run with more parts, or else of the second."""
        first, second = ({part.rank: _sum([part]) for part in parts} for parts in self.parts)
        parts, others = (first, 1) if (len(first), max(first)) > (len(second), max(second)) else (second, 0)
        if len(parts) == 1:
            return min(parts)
        with np.errstate(all="ignore"):
            if first.keys() == second.keys() and _pieces(self.parts[0]) == _pieces(self.parts[1]):
                misfits = {rank: np.square(second[rank] - first[rank])[:-1].sum() for rank in parts}
                return max(parts, key=lambda rank: np.inf if np.isnan(misfits[rank]) else misfits[rank])
            return blame.culprit(parts, self.sums[others])


class Pairing:
    """`pairs` has a pair for each rank or replica of a point. The `unlike` points are in both runs, in other shapes."""

    def __init__(self, first: list[Frame], second: list[Frame]) -> None:
        self.frames = [*first, *second]
        self.ranks = len(first), len(second)
        self.by_rank = _layout(first) == _layout(second)
        size = max(size_of(frame.prints) for frame in self.frames)
        self.runs = _parts(first, size), _parts(second, size)
        self.orders = _order(first), _order(second)
        for run, frames, other in zip(self.runs, (first, second), (second, first), strict=True):
            if frames[0].layout.endswith(f", DP {len(frames)}") and len(other) == 1 and self.is_repeated(_BATCH):
                run |= {point: [_as_replica(part) for part in parts] for point, parts in run.items() if point.kind}
        self.pairs: dict[Point, list[Pair]] = {}
        self.unlike: set[Point] = set()
        for point in self.runs[0].keys() & self.runs[1].keys():
            pair_up = _rank_by_rank if self.by_rank and point.kind else _as_wholes
            if pairs := list(pair_up(point, self.runs[0][point], self.runs[1][point])):
                self.pairs[point] = pairs
            else:
                self.unlike.add(point)

    def is_repeated(self, point: Point) -> bool:
        """Whether one run's ranks each have a copy of the other's tensor, as under parallelism written by hand."""
        few, many = sorted((run.get(point, []) for run in self.runs), key=len)
        if not few or few[0].entry.place.shape is None:
            return False
        shape, expected = few[0].entry.place.shape, _sum(few)
        alike = [_sum([part]) for part in many if part.entry.place.shape == shape]
        return bool(alike) and all(
            np.allclose(each, expected, 1e-4, 1e-4 * np.abs(expected[:-1]).max()) for each in alike
        )


def _as_replica(part: Part) -> Part:
    place = part.entry.place._replace(piece="", scale=1.0)
    return part._replace(entry=part.entry._replace(place=place))


def _layout(frames: list[Frame]) -> list[tuple[str, int]]:
    return [(frame.layout, frame.microbatches) for frame in frames]


def _parts(frames: list[Frame], size: int) -> dict[Point, list[Part]]:
    parts: defaultdict[Point, list[Part]] = defaultdict(list)
    for rank, frame in enumerate(frames):
        prints = shrunk(frame.prints, size)
        for entry in frame.entries:
            parts[entry.place.point].append(Part(rank, entry, prints[entry.print]))
    return dict(parts)


def _order(frames: list[Frame]) -> Order:
    ran: defaultdict[tuple[int, int], list[Point]] = defaultdict(list)
    for rank, frame in enumerate(frames):
        for entry in frame.entries:
            ran[rank, entry.place.stage].append(entry.place.point)
    return Order((stage, points) for (_, stage), points in ran.items())


def _rank_by_rank(point: Point, first: list[Part], second: list[Part]) -> Iterator[Pair]:
    others = {part.rank: part for part in second}
    both = [(part, others[part.rank]) for part in first if part.rank in others]
    if all(_outline(one.entry) == _outline(other.entry) for one, other in both):
        for one, other in both:
            if one.entry.elements:
                yield Pair(point, ([one], [other]), (one.print[OWN].astype(float), other.print[OWN].astype(float)))


def _outline(entry: Entry) -> tuple[int, int, bool]:
    return entry.elements, entry.place.columns, is_float(entry.place.dtype)


def _as_wholes(point: Point, first: list[Part], second: list[Part]) -> Iterator[Pair]:
    outlines = {(part.entry.place.shape, is_float(part.entry.place.dtype)) for part in (*first, *second)}
    if len(outlines) > 1 or first[0].entry.place.shape is None:
        return
    wholes = _replicas(first), _replicas(second)
    counts = {_samples(whole) if point.kind else 1 for replicas in wholes for whole in replicas}
    if len(counts) == 1 and all(any(part.entry.elements for part in parts) for parts in (first, second)):
        for number in range(max(map(len, wholes))):
            one, other = (replicas[number % len(replicas)] for replicas in wholes)
            yield Pair(point, (one, other), (_sum(one), _sum(other)), is_unsigned=point.kind is not None)


def _replicas(parts: list[Part]) -> list[list[Part]]:
    """Each is a whole tensor: one holder's part of every piece."""
    holders: defaultdict[str, list[Part]] = defaultdict(list)
    for part in parts:
        holders[part.entry.place.piece].append(part)
    count = max(map(len, holders.values()))
    return [[each[number % len(each)] for each in holders.values()] for number in range(count)]


def _pieces(parts: list[Part]) -> dict[int, str]:
    return {part.rank: part.entry.place.piece for part in parts}


def _samples(parts: list[Part]) -> int:
    return sum({part.entry.place.piece.partition("|")[0]: part.entry.samples for part in parts}.values())


def _sum(parts: list[Part]) -> Values:
    total = np.zeros(parts[0].print.shape[1:])
    with np.errstate(all="ignore"):
        for part in parts:
            scaled = part.print[WHOLE].astype(float) * part.entry.place.scale
            scaled[-1] *= part.entry.place.scale
            total += scaled
    return total


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype
