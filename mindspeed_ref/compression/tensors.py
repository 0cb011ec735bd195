"""Tensors to planes and blocks, and the file around them."""

import math
import struct
import zlib
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from mindspeed_ref.compression.segments import decode_segment, encode_segment

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_INTEGER = {2: torch.int16, 4: torch.int32}
_BLOCK_BITS = 15


@dataclass(frozen=True)
class Compressed:
    """A tensor's file, which the reference always keeps in host memory."""

    _data: bytes = field(repr=False)
    device: torch.device

    @property
    def nbytes(self) -> int:
        return len(self._data)

    @property
    def device_nbytes(self) -> int:
        return self.nbytes if self.device.type == "cpu" else 0

    @property
    def host_nbytes(self) -> int:
        return self.nbytes - self.device_nbytes

    def to_bytes(self) -> bytes:
        return self._data

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "Compressed":
        """Reads a file, which will decompress to the CPU. A damaged one is a ValueError."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data must be bytes, not {type(data).__name__}")
        _parse(bytes(data))
        return cls(bytes(data), torch.device("cpu"))


def compress(tensor: Tensor) -> Compressed:
    """Codes every bit of a bf16, fp16 or fp32 tensor of any shape and strides."""
    _check_tensor(tensor)
    values = tensor.detach().resolve_neg().view(_INTEGER[tensor.itemsize]).cpu().flatten().long()
    upper = values >> 8 * (tensor.itemsize - 2)
    planes = [upper >> 7 & 0xFF, upper >> 8 & 0x80 | upper & 0x7F, values >> 8 & 0xFF, values & 0xFF]
    segments = [
        encode_segment(plane[start : start + 2**_BLOCK_BITS])
        for start in range(0, len(values), 2**_BLOCK_BITS)
        for plane in planes[: tensor.itemsize]
    ]
    data = struct.pack("<4sHBBI", b"MSLC", 1, DTYPES.index(tensor.dtype), _BLOCK_BITS, tensor.dim())
    data += struct.pack(f"<{tensor.dim()}Q{len(segments)}I", *tensor.shape, *map(len, segments)) + b"".join(segments)
    return Compressed(data + struct.pack("<I", zlib.crc32(data)), tensor.device)


def decompress(compressed: Compressed) -> Tensor:
    """Returns a new contiguous tensor with the same bits, shape, dtype and device."""
    if not isinstance(compressed, Compressed):
        raise TypeError(f"compressed must be this package's Compressed, not {type(compressed).__name__}")
    dtype, shape, segments = _parse(compressed.to_bytes())
    symbols = [decode_segment(segment, count) for segment, count in segments]
    nothing = torch.empty(0, dtype=torch.int64)
    planes = [torch.cat([nothing, *symbols[plane :: dtype.itemsize]]) for plane in range(dtype.itemsize)]
    values = (planes[1] & 0x80) << 8 | planes[0] << 7 | planes[1] & 0x7F
    for plane in planes[2:]:
        values = values << 8 | plane
    return values.to(_INTEGER[dtype.itemsize]).to(compressed.device).view(dtype).view(shape)


def _check_tensor(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in DTYPES:
        raise ValueError(f"tensor must be bf16, fp16 or fp32, not {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise ValueError("tensor must be dense and hold data")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("tensor's storage has been emptied")


def _parse(data: bytes) -> tuple[torch.dtype, tuple[int, ...], list[tuple[bytes, int]]]:
    """Returns the dtype, the shape, and each segment with its number of symbols."""

    def require(condition: bool, otherwise: str) -> None:
        if not condition:
            raise ValueError(f"data {otherwise}")

    require(len(data) >= 16 and data[:4] == b"MSLC", "is not a compressed tensor")
    version, dtype, block_bits, axes = struct.unpack_from("<HBBI", data, 4)
    require(version == 1, f"has format version {version}; this release reads version 1")
    body, directory = data[:-4], 12 + 8 * axes
    require(data[-4:] == struct.pack("<I", zlib.crc32(body)), "is truncated or corrupt: wrong checksum")
    require(dtype < len(DTYPES) and 9 <= block_bits <= 24 and directory <= len(body), "has a corrupt header")
    shape = struct.unpack_from(f"<{axes}Q", body, 12)
    factors = [length for length in shape if length > 1]
    require(len(factors) < 63 and math.prod(factors) < 2**63, "has a corrupt shape")

    values, block, planes = math.prod(shape), 2**block_bits, DTYPES[dtype].itemsize
    entries = -(-values // block) * planes
    require(directory + 4 * entries <= len(body), "has a corrupt directory")
    sizes = struct.unpack_from(f"<{entries}I", body, directory)
    counts = [min(block, values - entry // planes * block) for entry in range(entries)]
    edges = list(accumulate(sizes, initial=directory + 4 * entries))
    fitting = all(1 <= size <= count for size, count in zip(sizes, counts, strict=True))
    require(fitting and edges[-1] == len(body), "has a corrupt directory")
    return DTYPES[dtype], shape, list(zip((body[start:end] for start, end in pairwise(edges)), counts, strict=True))
