"""The HANS lossless codec.

CANN's stream is not published, so this one is the model's own, after the method that its kernel shows: the byte that
holds the exponent is replaced by its rank in `pdf`, and each block of 64 ranks is packed at the width of its largest.
Sizes, overflow into `var` and the dependence on `pdf` are therefore real, but no size equals a device's.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conformance.emulator.device import memory
from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.limits import FLOATS, Limits

Bytes = NDArray[np.uint8]

_BLOCK = 64
_ELEMENTS_PER_CORE = 32768
_VECTOR_CORES = 48
_SLACK_PER_CORE = 8448
_HEADER_BYTES = 512
_HEADER = struct.Struct("<4sQQ?")  # Mark, elements, stream bytes, reshuff.
_MARK = b"HANS"


def _bytes(tensor: Tensor) -> Bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _check(limits: Limits, data: Tensor, pdf: Tensor, buffers: dict[str, Tensor], reshuff: bool) -> None:
    limits.chips("a2", "a3")
    limits.dtype("the data", data, FLOATS)
    n = data.numel()
    limits.require(n >= _ELEMENTS_PER_CORE and n % _BLOCK == 0, f"{n} elements: need a multiple of 64 from 32768 up")
    limits.dtype("pdf", pdf, (torch.int32,))
    limits.require(pdf.numel() == 256 and pdf.is_contiguous(), "pdf must hold 256 contiguous counts")
    for name, buffer in buffers.items():
        limits.dtype(name, buffer, (data.dtype,))
        limits.require(buffer.is_contiguous(), f"{name} must be contiguous")
    raw = data.nbytes - n
    limits.require(buffers["mantissa"].nbytes == raw, f"mantissa must hold exactly {raw} bytes")
    limits.require(buffers["fixed"].nbytes >= _HEADER_BYTES, "fixed must hold at least 512 bytes")
    bound = n + n // _BLOCK + _SLACK_PER_CORE * min(n // _ELEMENTS_PER_CORE, _VECTOR_CORES) + _HEADER_BYTES
    room = buffers["fixed"].nbytes + (0 if reshuff else buffers["var"].nbytes)
    limits.require(room >= bound, f"fixed{'' if reshuff else ' and var'} must hold {bound} bytes, not {room}")


def _symbols_by_rank(pdf: Tensor) -> Bytes:
    return np.argsort(-pdf.reshape(-1).numpy().astype(np.int64), kind="stable").astype(np.uint8)


def _pack(ranks: Bytes) -> Bytes:
    """Each block's width, and then for each bit the planes of the blocks that are wide enough to have it."""
    blocks = ranks.reshape(-1, _BLOCK)
    widths = np.frexp(blocks.max(axis=1))[1].astype(np.uint8)
    planes = [np.packbits(blocks[widths > bit] & (1 << bit)) for bit in range(8)]
    return np.concatenate([widths, *planes])


def _unpack(stream: Bytes, n: int) -> Bytes | None:
    widths, start = stream[: n // _BLOCK], n // _BLOCK
    if start + int(widths.sum(dtype=np.int64)) * _BLOCK // 8 != len(stream) or widths.max() > 8:
        return None
    blocks = np.zeros((len(widths), _BLOCK), np.uint8)
    for bit in range(8):
        wide = widths > bit
        stop = start + int(wide.sum()) * _BLOCK // 8
        blocks[wide] |= np.unpackbits(stream[start:stop]).reshape(-1, _BLOCK) << bit
        start = stop
    return blocks.reshape(-1)


@models("npu_hans_encode")
def encode(data: Tensor, statistic: bool = False, reshuff: bool = False, *, out: Sequence[Tensor]) -> None:
    pdf, mantissa, fixed, var = out
    _check(Limits("npu_hans_encode"), data, pdf, {"mantissa": mantissa, "fixed": fixed, "var": var}, reshuff)
    elements = _bytes(data.contiguous()).reshape(data.numel(), -1)
    if statistic:
        pdf.view(-1).copy_(torch.from_numpy(np.bincount(elements[:, -1], minlength=256)))
    stream = _pack(np.argsort(_symbols_by_rank(pdf)).astype(np.uint8)[elements[:, -1]])
    _bytes(mantissa).reshape(data.numel(), -1)[:] = elements[:, :-1]
    header = _HEADER.pack(_MARK, data.numel(), len(stream), reshuff).ljust(_HEADER_BYTES, b"\0")
    whole = np.concatenate([np.frombuffer(header, np.uint8), stream])
    kept, overflow = whole[: fixed.nbytes], whole[fixed.nbytes :]
    _bytes(fixed)[: len(kept)] = kept
    if len(overflow):
        _bytes(var)[: len(overflow)] = overflow


@models("npu_hans_decode")
def decode(mantissa: Tensor, fixed: Tensor, var: Tensor, pdf: Tensor, reshuff: bool = False, *, out: Tensor) -> None:
    """Another `pdf` or a reused `var` gives wrong values and no error, as on a device."""
    limits = Limits("npu_hans_decode")
    _check(limits, out, pdf, {"mantissa": mantissa, "fixed": fixed, "var": var}, reshuff)
    mark, n, length, reshuffled = _HEADER.unpack_from(_bytes(fixed).data)
    limits.require(mark == _MARK and n == out.numel(), f"fixed does not hold {out.numel()} encoded elements")
    limits.require(reshuffled == reshuff, "reshuff must be what it was for encoding")
    kept = _bytes(fixed)[_HEADER_BYTES:][:length]
    ranks = _unpack(np.concatenate([kept, _bytes(var)[: length - len(kept)]]), n)
    if ranks is None:
        return memory.poison(out)
    elements = np.column_stack([_bytes(mantissa).reshape(n, -1), _symbols_by_rank(pdf)[ranks]])
    out.copy_(torch.from_numpy(elements).view(out.dtype).view(out.shape))
    return None
