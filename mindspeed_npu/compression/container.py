"""The header, directory and checksum of docs/internals/compression-format.md."""

import math
import struct
import zlib

import numpy as np
import torch

from mindspeed_npu.backends.codec.payloads import Segments

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_MAGIC = b"MSLC"
_VERSION = 1
_HEADER = struct.Struct("<4sHBBI")
_CHECKSUM = struct.Struct("<I")
_BLOCK_BITS = range(9, 25)


def no_segments(dtype: torch.dtype) -> Segments:
    """The payload of an empty tensor."""
    data = torch.empty(0, dtype=torch.uint8, device="cpu")
    return Segments(1 << _BLOCK_BITS[0], np.empty((0, dtype.itemsize), np.uint32), data)


def framing_nbytes(shape: torch.Size, segments: Segments) -> int:
    """All of the file but the segments themselves."""
    return _HEADER.size + 8 * len(shape) + segments.sizes.nbytes + _CHECKSUM.size


def write(shape: torch.Size, dtype: torch.dtype, segments: Segments) -> bytes:
    header = _HEADER.pack(_MAGIC, _VERSION, DTYPES.index(dtype), segments.block.bit_length() - 1, len(shape))
    framing = header + struct.pack(f"<{len(shape)}Q", *shape) + segments.sizes.astype("<u4").tobytes()
    data = segments.data.cpu().numpy().data
    return b"".join([framing, data, _CHECKSUM.pack(zlib.crc32(data, zlib.crc32(framing)))])


def read(data: bytes) -> tuple[torch.Size, torch.dtype, Segments]:
    """Checks everything outside the segments, and allocates nothing that the length of `data` does not justify."""
    if len(data) < _HEADER.size + _CHECKSUM.size or not data.startswith(_MAGIC):
        raise ValueError("data is not a compressed tensor")
    _, version, dtype_index, block_bits, axes = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise ValueError(f"data has format version {version}; this release reads version {_VERSION}")
    body = memoryview(data)[: -_CHECKSUM.size]
    if _CHECKSUM.unpack_from(data, len(body)) != (zlib.crc32(body),):
        raise ValueError("data is truncated or corrupt: its checksum is wrong")
    directory_start = _HEADER.size + 8 * axes
    if dtype_index >= len(DTYPES) or block_bits not in _BLOCK_BITS or directory_start > len(body):
        raise ValueError("data has a corrupt header")
    shape = struct.unpack_from(f"<{axes}Q", body, _HEADER.size)
    # Counted first, because a product of very many lengths takes minutes.
    factors = [length for length in shape if length > 1]
    if len(factors) >= 63 or math.prod(factors) >= 1 << 63:
        raise ValueError("data has a corrupt shape")
    dtype = DTYPES[dtype_index]
    return torch.Size(shape), dtype, _read_segments(body[directory_start:], math.prod(shape), 1 << block_bits, dtype)


def _read_segments(body: memoryview, count: int, block: int, dtype: torch.dtype) -> Segments:
    blocks = -(-count // block)
    directory_size = 4 * blocks * dtype.itemsize
    if directory_size > len(body):
        raise ValueError("data has a corrupt directory")
    sizes = np.frombuffer(body[:directory_size], "<u4").astype(np.uint32).reshape(blocks, dtype.itemsize)
    counts = np.minimum(block, count - block * np.arange(blocks))[:, None]
    if ((sizes == 0) | (sizes > counts)).any() or directory_size + int(sizes.sum(dtype=np.int64)) != len(body):
        raise ValueError("data has a corrupt directory")
    return Segments(block, sizes, torch.from_numpy(np.frombuffer(body[directory_size:], np.uint8).copy()))
