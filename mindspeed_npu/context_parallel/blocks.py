"""Which of one rank's queries see which of another's keys, as rectangles that need no mask.

Between two ranks, the visible keys all lie before the queries, so only the one document that crosses the gap counts.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from mindspeed_npu.backends.attention import Sight

# What Ascend's operator takes in one call.
_MOST_DOCUMENTS = 1024


class Block(NamedTuple):
    """`queries` and `keys` index [T, B, ...]. `ends` is as for `attend_block`."""

    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    ends: Sequence[int] | None = None


class Plan:
    """For a ring of `ranks` that hold `tokens` each."""

    def __init__(self, ranks: int, tokens: int, documents: Tensor | None) -> None:
        self._ranks, self._chunk = ranks, tokens // 2
        self._ends = [(slice(None), [ranks * tokens])]
        if documents is not None:
            self._ends = [(slice(b, b + 1), Sight(documents=row).ends()) for b, row in enumerate(documents.split(1))]

    def blocks(self, rank: int, source: int) -> Iterator[Block]:
        """For the queries of `rank` and the keys of `source`. A query is in one at most, or for its own keys in one."""
        for samples, ends in self._ends:
            yield from self._own(rank, samples, ends) if source == rank else self._across(rank, source, samples, ends)

    def _own(self, rank: int, samples: slice, ends: Sequence[int]) -> Iterator[Block]:
        bounds = sorted({0, *(self._held_before(end, rank) for end in ends)})
        for first in range(0, len(bounds) - 1, _MOST_DOCUMENTS):
            start, *own = bounds[first : first + _MOST_DOCUMENTS + 1]
            tokens = slice(start, own[-1]), samples
            yield Block(tokens, tokens, [end - start for end in own])

    def _across(self, rank: int, source: int, samples: slice, ends: Sequence[int]) -> Iterator[Block]:
        # Either the source's early chunk precedes both of ours, or both of its chunks precede our late one.
        gap = (source + 1 if source < rank else 2 * self._ranks - 1 - rank) * self._chunk
        crossing = bisect_right(ends, gap)
        start, end = ends[crossing - 1] if crossing else 0, ends[crossing]
        queries = slice(self._held_before(gap, rank), self._held_before(end, rank))
        keys = slice(self._held_before(start, source), self._held_before(gap, source))
        if queries.start < queries.stop and keys.start < keys.stop:
            yield Block((queries, samples), (keys, samples))

    def _held_before(self, place: int, rank: int) -> int:
        """How many of a rank's tokens lie before that place in the whole sequence."""
        starts = (chunk * self._chunk for chunk in (rank, 2 * self._ranks - 1 - rank))
        return sum(min(max(place - start, 0), self._chunk) for start in starts)
