"""Our format, compiled. The kernels release the GIL, so a worker thread can run them beside the model."""

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.codec.cpu.blocks import code_blocks, decode_blocks, gather_blocks
from mindspeed_npu.backends.codec.cpu.fitting import fit_levels
from mindspeed_npu.backends.codec.cpu.groups import Bytes, memory_of
from mindspeed_npu.backends.codec.payloads import CORRUPT_SEGMENT, Segments
from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.backends.threads import in_parts

# A block's planes and scratch stay in the second-level cache.
_BLOCK = 1 << 16
_CPU = torch.device("cpu")


def encode(values: Tensor, table: SymbolTable) -> Segments:
    """Two passes, so that the result is allocated at its size and raw planes are written only once."""
    levels, blocks, planes = table.fitted(_fit, values), -(-values.numel() // _BLOCK), values.itemsize
    sizes, room = np.empty((blocks, planes), np.uint32), np.empty(values.nbytes, np.uint8)
    source = *memory_of(values), _BLOCK, sizes
    size = sum(
        in_parts(lambda part: code_blocks(*source, levels, room, part.start, part.stop), blocks, _BLOCK * planes)
    )
    data = torch.empty(size, dtype=torch.uint8, device=_CPU)
    target = memory_of(data)
    in_parts(lambda part: gather_blocks(*source, room, *target, part.start, part.stop), blocks, _BLOCK * planes)
    return Segments(_BLOCK, sizes, data)


def decode(out: Tensor, segments: Segments) -> None:
    data, block, sizes = segments.data, segments.block, segments.sizes
    arguments = *memory_of(data), block, sizes, *memory_of(out)
    if not all(
        in_parts(lambda part: decode_blocks(*arguments, part.start, part.stop), len(sizes), block * out.itemsize)
    ):
        raise ValueError(CORRUPT_SEGMENT)


def _fit(values: Tensor) -> Bytes:
    """The sample grows with the tensor, so that fitting stays a small part of the work."""
    # fp16's first plane has three bits of the mantissa, and so more symbols to rank.
    least = 4096 if values.dtype == torch.float16 else 1024
    return fit_levels(values, min(max(values.numel() // 256, least), 16384))
