"""Chooses levels for the symbols of a sample.

One plane's levels are a row of bytes, as a segment has them: each level's width and alphabet, and then a zero. No
symbol occurs twice in a row, and a plane with no levels is stored raw.
"""

import numpy as np
from torch import Tensor

from mindspeed_npu.backends.codec.cpu.groups import Bytes, as_int, bytes_at, memory_of
from mindspeed_npu.backends.codec.cpu.planes import Counts, count_symbols
from mindspeed_npu.backends.codec.payloads import MAX_LEVELS, MAX_WIDTH
from mindspeed_npu.backends.compiling import compiled

LEVELS_BYTES = 256 + MAX_LEVELS + 1
# Levels take time. A code is charged this many bits for each that it passes, and a plane this many for having any.
_LEVEL_TOLL = 0.06
_CODING_TOLL = 0.4
# An alphabet and a group's filling are charged as if a segment were no longer than this.
_CHARGED_SEGMENT = 16384
# A sample costs a cache miss a run, and little for each value of it.
_RUN = 16


def fit_levels(values: Tensor, sample_size: int) -> Bytes:
    """A row of levels for each plane of flat, contiguous values on the CPU."""
    levels = np.zeros((values.itemsize, LEVELS_BYTES), np.uint8)
    _fit_planes(*memory_of(values), sample_size, levels)
    return levels


@compiled
def _fit_planes(address: int, nbytes: int, sample_size: int, levels: Bytes) -> None:
    planes = len(levels)
    counts = np.empty((planes, 256), np.int32)
    total = count_symbols(bytes_at(address, nbytes), planes, sample_size // _RUN, as_int(_RUN), counts)
    share = total / min(nbytes // planes, _CHARGED_SEGMENT)
    for plane in range(planes):
        fit_plane(counts[plane], total, share, 8 - _CODING_TOLL, levels[plane])


@compiled
def fit_plane(counts: Counts, total: int, share: float, to_beat: float, levels: Bytes) -> bool:
    """Writes the cheapest levels, if a symbol takes under `to_beat` bits in them.

    The `total` symbols that were counted bear `share` of the cost of the alphabets.
    """
    # No code is shorter than the entropy, which is at least -log2 of the chance that two symbols are equal.
    equal_pairs = -total
    for symbol in range(256):
        equal_pairs += counts[symbol] * counts[symbol]
    if to_beat <= 1 or equal_pairs * 2.0**to_beat <= total * (total - 1):
        return False
    ranked = np.empty(256, np.uint8)
    seen = _rank(counts, ranked)

    # The cheapest way to store the symbols of each rank and above: its bits, first width and number of levels.
    bits, widths, depths = np.empty(257, np.float64), np.empty(257, np.uint8), np.empty(257, np.uint8)
    bits[seen], depths[seen] = 0, 0
    # Each level has a price, which rises until there are few enough of them.
    price = 8.0
    while True:
        reaching = 0
        for rank in range(seen - 1, -1, -1):
            reaching += counts[ranked[rank]]
            bits[rank], widths[rank], depths[rank] = 8 * reaching, 0, 0
            for width in range(1, MAX_WIDTH + 1):
                end = rank + (1 << width) - 1
                later = min(end, seen)
                cost = (width + _LEVEL_TOLL) * reaching + share * ((8 << width) + 32 * width) + price + bits[later]
                if cost < bits[rank] and end <= 256:
                    bits[rank], widths[rank], depths[rank] = cost, width, depths[later] + 1
        if depths[0] <= MAX_LEVELS:
            break
        price *= 2
    if bits[0] >= to_beat * total:
        return False

    rank, written = 0, 0
    while rank < seen and widths[rank]:
        width = as_int(widths[rank])
        levels[written] = width
        for code in range(1, 1 << width):
            levels[written + code] = ranked[rank]
            rank += 1
        written += 1 << width
    levels[written] = 0
    return True


@compiled
def bits_under(levels: Bytes, counts: Counts, total: int) -> float:
    """What a symbol takes on average."""
    bits, reaching, at = 0, total, 0
    while levels[at]:
        width = as_int(levels[at])
        bits += width * reaching
        for code in range(1, 1 << width):
            reaching -= counts[levels[at + code]]
        at += 1 << width
    return (bits + 8 * reaching) / total


@compiled
def _rank(counts: Counts, ranked: Bytes) -> int:
    """Orders all symbols from the most frequent down, and returns how many occur."""
    keys, seen = np.empty(256, np.int32), 0
    for symbol in range(256):
        if counts[symbol]:
            keys[seen] = counts[symbol] << 8 | symbol
            seen += 1
        else:
            ranked[255 - symbol + seen] = symbol
    # Quadratic, but without a branch.
    for index in range(seen):
        key, rank = keys[index], 0
        for other in range(seen):
            rank += keys[other] > key
        ranked[rank] = key & 0xFF
    return seen
