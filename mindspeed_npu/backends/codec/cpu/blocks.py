"""The kernels that Python calls. Each takes blocks `first` to `stop` of a tensor, and no block depends on another.

Tensors come as an address and a number of bytes. `sizes` is the directory, with a row for each block.
"""

import numpy as np
from numpy.typing import NDArray

from mindspeed_npu.backends.codec.cpu.fitting import LEVELS_BYTES, bits_under, fit_plane
from mindspeed_npu.backends.codec.cpu.groups import Bytes, address_of, as_int, bytes_at, repeat, store
from mindspeed_npu.backends.codec.cpu.planes import count_symbols, join_planes, take_plane
from mindspeed_npu.backends.codec.cpu.segments import SLACK, copy, decode_segment, encode_segment
from mindspeed_npu.backends.compiling import compiled

Sizes = NDArray[np.uint32]

# A block is judged by this many of its values.
_GLANCE = 256


@compiled
def code_blocks(
    address: int, nbytes: int, block: int, sizes: Sizes, levels: Bytes, room: Bytes, first: int, stop: int
) -> int:
    """Sizes every segment, and returns the sum. Those that are not raw go to `room`, where their block would lie.

    A block keeps the tensor's `levels` unless a glance finds others that are a bit a symbol shorter. The low bytes of a
    log-softmax are such: each row has a few values, and every row has others.
    """
    planes = len(levels)
    symbols = _scratch(min(block, nbytes // planes) + SLACK)
    counts, table, own = np.empty((planes, 256), np.int32), _scratch(as_int(256)), _scratch(as_int(LEVELS_BYTES))
    total = 0
    for index in range(first, stop):
        written = index * block * planes
        values = bytes_at(address, nbytes)[written : written + block * planes]
        upcoming = address + written + (len(values) if index + 1 < stop else 0)
        count, glanced = len(values) // planes, 0
        for plane in range(planes):
            # The glance comes after one pass in order, which has brought the block into the cache.
            varies = plane > 0 or take_plane(values, planes, plane, symbols)
            if plane == 0:
                glanced = count_symbols(values, planes, as_int(_GLANCE), as_int(1), counts)
            to_beat = min(bits_under(levels[plane], counts[plane], glanced), 8) - 1
            chosen = own if fit_plane(counts[plane], glanced, 1.0, to_beat, own) else levels[plane]
            if plane > 0 and (chosen[0] or count < _GLANCE):
                varies = take_plane(values, planes, plane, symbols)
            size = 1
            if varies:
                size = encode_segment(symbols, count, chosen, table, room[written : written + count], upcoming)
            else:
                room[written] = symbols[0]
            sizes[index, plane], total = size, total + size
            written += size if size < count else 0
    return total


@compiled
def gather_blocks(
    address: int,
    nbytes: int,
    block: int,
    sizes: Sizes,
    room: Bytes,
    data_at: int,
    data_nbytes: int,
    first: int,
    stop: int,
) -> None:
    """Lays the segments side by side, now that their sizes are known. Raw ones come straight from the values."""
    planes, data, written = sizes.shape[1], bytes_at(data_at, data_nbytes), _start_of(first, sizes)
    for index in range(first, stop):
        read = index * block * planes
        values = bytes_at(address, nbytes)[read : read + block * planes]
        for plane in range(planes):
            size = as_int(sizes[index, plane])
            if size * planes == len(values):
                take_plane(values, planes, plane, data[written : written + size])
            else:
                copy(room[read : read + size], data[written : written + size])
                read += size
            written += size


@compiled
def decode_blocks(
    data_at: int, data_nbytes: int, block: int, sizes: Sizes, address: int, nbytes: int, first: int, stop: int
) -> bool:
    """Returns False at a corrupt segment."""
    planes, data, read = sizes.shape[1], bytes_at(data_at, data_nbytes), _start_of(first, sizes)
    row = (min(block, nbytes // planes) + 63 & -64) + SLACK
    rows, table = _scratch((planes + 1) * row), _scratch(as_int(256))
    for index in range(first, stop):
        values = bytes_at(address, nbytes)[index * block * planes : (index + 1) * block * planes]
        count = len(values) // planes
        exponent = leading = middle = last = rows
        for plane in range(planes):
            symbols = segment = data[read : read + sizes[index, plane]]
            read += len(segment)
            if len(segment) != count:
                symbols = rows[plane * row : (plane + 1) * row]
                if len(segment) == 1:
                    for at in range(0, count, 64):
                        store(symbols, at, repeat(segment[0]))
                elif not len(segment) or not decode_segment(segment, count, table, rows[planes * row :], symbols):
                    return False
            exponent, leading, middle, last = leading, middle, last, symbols
        if planes == 2:
            exponent, leading = middle, last
        join_planes(exponent, leading, middle, last, planes, values)
    return True


@compiled
def _start_of(block: int, sizes: Sizes) -> int:
    start = 0
    for index in range(block):
        for plane in range(sizes.shape[1]):
            start += sizes[index, plane]
    return start


@compiled
def _scratch(nbytes: int) -> Bytes:
    """Starts on a cache line."""
    memory = np.empty(nbytes + 63, np.uint8)
    start = -address_of(memory) & 63
    return memory[start : start + nbytes]
