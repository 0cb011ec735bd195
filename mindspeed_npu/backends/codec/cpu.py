"""Our format, compiled. The kernels release the GIL, so a worker thread can run them beside the model."""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.codec.cpu_segments import Bytes, decode_segment, encode_segment
from mindspeed_npu.backends.codec.payloads import CORRUPT_SEGMENT, Segments
from mindspeed_npu.backends.codec.tables import SymbolTable, fit_levels

Halves = NDArray[np.uint16]

# A block's planes and scratch stay in the second-level cache.
_BLOCK = 1 << 16


def encode(values: Tensor, table: SymbolTable) -> Segments:
    levels = table.fitted(_fit_level_headers, values)
    sizes = np.empty((-(-len(values) // _BLOCK), values.itemsize), np.uint32)
    room = np.empty(values.nbytes, np.uint8)
    size = _encode_blocks(_as_array(values.view(torch.uint16)), levels, _BLOCK, sizes, room)
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    _as_array(data)[:] = room[:size]
    return Segments(_BLOCK, sizes, data)


def decode(out: Tensor, segments: Segments) -> None:
    if not _decode_blocks(_as_array(segments.data), segments.sizes, segments.block, _as_array(out.view(torch.uint16))):
        raise ValueError(CORRUPT_SEGMENT)


def _fit_level_headers(values: Tensor) -> Bytes:
    """One row a plane: each level's width and alphabet, then zeros."""
    rows = [b"".join(bytes([len(a).bit_length()]) + a for a in levels) for levels in fit_levels(values)]
    return np.array([list(row.ljust(max(map(len, rows)) + 1, b"\0")) for row in rows], np.uint8)


def _as_array(tensor: Tensor) -> NDArray[np.generic]:
    # Not Tensor.numpy(), which forbids resizing the storage ever after.
    return np.from_dlpack(tensor)


@njit(cache=True, nogil=True)
def _encode_blocks(halves: Halves, levels: Bytes, block: int, sizes: NDArray[np.uint32], out: Bytes) -> int:
    blocks, planes = sizes.shape
    stride = block * planes // 2
    longest = min(block, len(halves))
    symbols = np.empty((planes, longest), np.uint8)
    scratch = np.empty((2, (longest // 64 + 1) * 64), np.uint8)
    written = 0
    for index in range(blocks):
        count = _split(halves[index * stride : (index + 1) * stride], symbols)
        for plane in range(planes):
            size = encode_segment(symbols[plane][:count], levels[plane], scratch, out[written : written + count])
            sizes[index, plane] = size
            written += size
    return written


@njit(cache=True, nogil=True)
def _decode_blocks(data: Bytes, sizes: NDArray[np.uint32], block: int, halves: Halves) -> bool:
    blocks, planes = sizes.shape
    stride = block * planes // 2
    longest = min(block, len(halves))
    symbols = np.empty((planes, longest), np.uint8)
    scratch = np.empty((2, (longest // 64 + 1) * 64), np.uint8)
    read = 0
    for index in range(blocks):
        values = halves[index * stride : (index + 1) * stride]
        for plane in range(planes):
            segment = data[read : read + sizes[index, plane]]
            read += len(segment)
            if not decode_segment(segment, scratch, symbols[plane][: 2 * len(values) // planes]):
                return False
        _join(symbols, values)
    return True


@njit(cache=True, nogil=True)
def _split(halves: Halves, planes: Bytes) -> int:
    exponent, leading = planes[0], planes[1]
    if len(planes) == 2:
        for i in range(len(halves)):
            exponent[i], leading[i] = halves[i] >> 7, halves[i] >> 8 & 0x80 | halves[i] & 0x7F
        return len(halves)
    middle, last = planes[2], planes[3]
    for i in range(len(halves) // 2):
        lower, upper = halves[2 * i], halves[2 * i + 1]
        exponent[i], leading[i], middle[i], last[i] = upper >> 7, upper >> 8 & 0x80 | upper & 0x7F, lower >> 8, lower
    return len(halves) // 2


@njit(cache=True, nogil=True)
def _join(planes: Bytes, halves: Halves) -> None:
    exponent, leading = planes[0], planes[1]
    if len(planes) == 2:
        for i in range(len(halves)):
            halves[i] = (leading[i] & 0x80) << 8 | exponent[i] << 7 | leading[i] & 0x7F
        return
    middle, last = planes[2], planes[3]
    for i in range(len(halves) // 2):
        halves[2 * i] = middle[i] << 8 | last[i]
        halves[2 * i + 1] = (leading[i] & 0x80) << 8 | exponent[i] << 7 | leading[i] & 0x7F
