"""Our format, compiled. The kernels release the GIL, so a worker thread can run them beside the model."""

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.codec.cpu_kernels import Bytes, decode_blocks, encode_blocks
from mindspeed_npu.backends.codec.payloads import CORRUPT_SEGMENT, Segments
from mindspeed_npu.backends.codec.tables import SymbolTable, fit_levels
from mindspeed_npu.backends.cpu_floats import array_of

# A block's planes and scratch stay in the second-level cache.
_BLOCK = 1 << 16


def encode(values: Tensor, table: SymbolTable) -> Segments:
    levels = table.fitted(_fit_level_headers, values)
    sizes = np.empty((-(-len(values) // _BLOCK), values.itemsize), np.uint32)
    room = np.empty(values.nbytes, np.uint8)
    size = encode_blocks(array_of(values).view(np.uint16), levels, _BLOCK, sizes, room)
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    data.numpy()[:] = room[:size]
    return Segments(_BLOCK, sizes, data)


def decode(out: Tensor, segments: Segments) -> None:
    if not decode_blocks(segments.data.numpy(), segments.sizes, segments.block, array_of(out).view(np.uint16)):
        raise ValueError(CORRUPT_SEGMENT)


def _fit_level_headers(values: Tensor) -> Bytes:
    """One row a plane: each level's width and alphabet, then zeros."""
    rows = [b"".join(bytes([len(a).bit_length()]) + a for a in levels) for levels in fit_levels(values)]
    return np.array([list(row.ljust(max(map(len, rows)) + 1, b"\0")) for row in rows], np.uint8)
