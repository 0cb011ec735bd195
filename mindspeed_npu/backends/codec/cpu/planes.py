"""Values to planes and back. `values` are the bytes of floats that take `itemsize` each."""

import numpy as np
from numpy.typing import NDArray

from mindspeed_npu.backends.codec.cpu.groups import (
    Bytes,
    address_of,
    as_int,
    from_symbols,
    interleave,
    load,
    neither,
    prefetch,
    repeat,
    store,
    to_symbols,
    unzip,
)
from mindspeed_npu.backends.compiling import compiled

Counts = NDArray[np.int32]

# The CPU's own prefetcher stops at the end of each page.
_AHEAD = 4096


@compiled
def take_plane(values: Bytes, itemsize: int, plane: int, out: Bytes) -> bool:
    """Writes one symbol for each value, and returns whether they differ."""
    count = len(values) // itemsize
    first = _symbol(values, itemsize, plane, as_int(0))
    firsts, differing = repeat(first), np.uint64(0)
    for at in range(0, count - 63, 64):
        start = at * itemsize
        ahead = address_of(values) + start + _AHEAD
        prefetch(ahead)
        prefetch(ahead + 64)
        low, high = unzip(load(values, start), load(values, start + 64))
        if itemsize == 4:
            prefetch(ahead + 128)
            prefetch(ahead + 192)
            later_low, later_high = unzip(load(values, start + 128), load(values, start + 192))
            last, low = unzip(low, later_low)
            middle, high = unzip(high, later_high)
            if plane >= 2:
                low = middle if plane == 2 else last
        if plane < 2:
            exponent, leading = to_symbols(low, high)
            low = leading if plane else exponent
        store(out, at, low)
        if not differing:
            differing = neither(low, firsts, firsts)
    for at in range(count & -64, count):
        out[at] = _symbol(values, itemsize, plane, at)
        differing |= np.uint64(out[at] != first)
    return bool(differing)


@compiled
def join_planes(exponent: Bytes, leading: Bytes, middle: Bytes, last: Bytes, itemsize: int, values: Bytes) -> None:
    """The last two planes are read for fp32 only."""
    count = len(values) // itemsize
    for at in range(0, count - 63, 64):
        start = at * itemsize
        low, high = from_symbols(load(exponent, at), load(leading, at))
        if itemsize == 4:
            low, later_low = interleave(load(last, at), low)
            high, later_high = interleave(load(middle, at), high)
            third, fourth = interleave(later_low, later_high)
            store(values, start + 128, third)
            store(values, start + 192, fourth)
        first, second = interleave(low, high)
        store(values, start, first)
        store(values, start + 64, second)
    for at in range(count & -64, count):
        end = (at + 1) * itemsize
        values[end - 1] = leading[at] & 0x80 | exponent[at] >> 1
        values[end - 2] = exponent[at] << 7 | leading[at] & 0x7F
        if itemsize == 4:
            values[end - 3], values[end - 4] = middle[at], last[at]


@compiled
def count_symbols(values: Bytes, itemsize: int, runs: int, run: int, counts: Counts) -> int:
    """Fills a row of `counts` for each plane from `runs` runs of `run` values, or from all. Returns how many."""
    count = len(values) // itemsize
    if count <= runs * run:
        runs, run = 1, count
    for plane in range(itemsize):
        for symbol in range(256):
            counts[plane, symbol] = 0
    stretch = count // runs
    if run > 1:  # so that the cache misses overlap
        for index in range(runs):
            address = address_of(values) + _run_start(index, stretch, run) * itemsize
            prefetch(address)
            prefetch(address + run * itemsize - 1)
    for index in range(runs):
        start = _run_start(index, stretch, run)
        for at in range(start, start + run):
            # Unsigned indices spare numba's test for negative ones.
            end = (at + 1) * itemsize
            high, low = values[np.uint64(end - 1)], values[np.uint64(end - 2)]
            counts[0, np.uint8(high << 1 | low >> 7)] += 1
            counts[1, np.uint8(high & 0x80 | low & 0x7F)] += 1
            if itemsize == 4:
                counts[2, values[np.uint64(end - 3)]] += 1
                counts[3, values[np.uint64(end - 4)]] += 1
    return runs * run


@compiled
def _run_start(index: int, stretch: int, run: int) -> int:
    """Each stretch has its run in another place, by the golden ratio, so that no axis falls in step with them."""
    return index * stretch + ((index * 40503 & 0xFFFF) * (stretch - run + 1) >> 16)


@compiled
def _symbol(values: Bytes, itemsize: int, plane: int, index: int) -> np.uint8:
    end = (index + 1) * itemsize
    if plane >= 2:
        return np.uint8(values[end - 1 - plane])
    high, low = values[end - 1], values[end - 2]
    # Each is narrowed by itself: one is signed and the other is not, and numba would choose between them as floats.
    return np.uint8(high & 0x80 | low & 0x7F) if plane else np.uint8(high << 1 | low >> 7)
