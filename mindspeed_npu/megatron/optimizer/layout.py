"""Where n masters lie in a region of 2n 16-bit slots, whether split or merged. Integers only.

Split, one half of the region holds the weights. The other half holds a neighbour's weights, from the same
data-parallel bucket. Merged, the whole region holds fp32 masters.

The region changes form a piece at a time, starting far from the weights. The slots that a piece's masters will
cover are two runs as long as the piece, and both are emptied first: the `seat` trades places with the piece's low
halves, and whatever is in `passing` moves to where the piece's weights were.
"""

from typing import NamedTuple


class Piece(NamedTuple):
    """`elements` counts masters; the others count slots of the region."""

    elements: slice
    master: slice
    weight: slice
    passing: slice
    seat: slice


def cut(count: int, size: int, weights_first: bool) -> list[Piece]:
    """The pieces of a region, in the order in which they are split. They are merged in the opposite order."""

    def span(start: int, stop: int, total: int = 2 * count) -> slice:
        return slice(start, stop) if weights_first else slice(total - stop, total - start)

    bounds = [(start, min(start + size, count)) for start in range(0, count, size)]
    return [
        Piece(span(a, b, count), span(2 * a, 2 * b), span(a, b), span(2 * a, a + b), span(a + b, 2 * b))
        for a, b in bounds
    ]


def first_borrowed_shard(rank: int, world_size: int) -> int:
    """The lower of the two adjacent shards of a bucket that a rank's masters cover. One is the rank's own.

    Pairs start on even shards, so that masters are aligned to four bytes even if a shard's size is odd. The last of an
    odd number of ranks cannot, but then shards are even in size, since a bucket is.
    """
    return min(rank - rank % 2, world_size - 2)
