"""The norms in one pass over memory: each row is widened into the cache, reduced there, and written once."""

import numpy as np
import torch
from numba import float32
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled, compiled_in_any_order
from mindspeed_npu.backends.cpu_floats import Bits, Floats, array_of, narrow, widen
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.norm.portable import gain_of

_BF16, _FP16, _FP32 = range(3)
_FORMAT_OF = {torch.bfloat16: _BF16, torch.float16: _FP16, torch.float32: _FP32}
# Parameter gradients are summed over blocks of this many rows first, so that long sums stay accurate.
_BLOCK = 64


def _objection(rows: Tensor, *_: object) -> str | None:
    if rows.dtype not in _FORMAT_OF:
        return "the compiled norm computes in fp32"
    return None if rows.numel() else "the compiled norm takes no empty input"


@unless(_objection)
def forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, subtract_mean: bool, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    normed = rows.new_empty(rows.shape)
    mean, rstd = (rows.new_empty(len(rows), 1, dtype=torch.float32) for _ in range(2))
    _forward(
        _bits(rows),
        _floats(gain_of(weight, zero_centered)),
        np.zeros(len(weight), np.float32) if bias is None else _floats(bias),
        subtract_mean,
        np.float32(eps),
        _FORMAT_OF[rows.dtype],
        _bits(normed),
        _floats(mean),
        _floats(rstd),
    )
    return normed, mean if subtract_mean else None, rstd


@unless(_objection)
def backward(
    grad: Tensor, rows: Tensor, weight: Tensor, mean: Tensor | None, rstd: Tensor, has_bias: bool, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_rows = rows.new_empty(rows.shape)
    grad_weight, grad_bias = (rstd.new_zeros(len(weight)) for _ in range(2))
    _backward(
        _bits(grad),
        _bits(rows),
        _floats(gain_of(weight, zero_centered)),
        np.zeros(len(rows), np.float32) if mean is None else _floats(mean),
        _floats(rstd),
        mean is not None,
        _FORMAT_OF[rows.dtype],
        _bits(grad_rows),
        _floats(grad_weight),
        _floats(grad_bias),
    )
    return grad_rows, grad_weight, grad_bias if has_bias else None


def _bits(rows: Tensor) -> Bits:
    """Rows of fp32 travel as pairs of 16 bits too, so that each kernel is compiled once."""
    return array_of(rows.resolve_neg().contiguous()).view(np.uint16)


def _floats(vector: Tensor) -> Floats:
    return array_of(vector.float().resolve_neg().contiguous()).reshape(-1)


@compiled
def _forward(
    rows: Bits,
    gain: Floats,
    bias: Floats,
    subtract_mean: bool,
    eps: np.float32,
    form: int,
    normed: Bits,
    means: Floats,
    rstds: Floats,
) -> None:
    width = len(gain)
    row = np.empty(width, np.float32)
    for m in range(len(rows)):
        _load(rows[m], row, form)
        if subtract_mean:
            mean = means[m] = _sum(row) / float32(width)
            for k in range(width):
                row[k] -= mean
        rstd = rstds[m] = float32(1) / np.sqrt(_dot(row, row) / float32(width) + eps)
        for k in range(width):
            row[k] = row[k] * rstd * gain[k] + bias[k]
        _store(row, normed[m], form)


@compiled
def _backward(
    grads: Bits,
    rows: Bits,
    gain: Floats,
    means: Floats,
    rstds: Floats,
    subtract_mean: bool,
    form: int,
    grad_rows: Bits,
    grad_gain: Floats,
    grad_bias: Floats,
) -> None:
    width = len(gain)
    grad, unit = np.empty(width, np.float32), np.empty(width, np.float32)
    block_gain, block_bias = np.zeros(width, np.float32), np.zeros(width, np.float32)
    for m in range(len(rows)):
        _load(grads[m], grad, form)
        _load(rows[m], unit, form)
        mean, rstd = means[m], rstds[m]
        for k in range(width):
            unit[k] = (unit[k] - mean) * rstd
            block_gain[k] += grad[k] * unit[k]
            block_bias[k] += grad[k]
            grad[k] *= gain[k]
        along = _dot(grad, unit) / float32(width)
        level = _sum(grad) / float32(width) if subtract_mean else float32(0)
        for k in range(width):
            grad[k] = (grad[k] - unit[k] * along - level) * rstd
        _store(grad, grad_rows[m], form)
        if (m + 1) % _BLOCK == 0 or m + 1 == len(rows):
            _move(block_gain, grad_gain)
            _move(block_bias, grad_bias)


@compiled
def _move(block: Floats, total: Floats) -> None:
    for k in range(len(block)):
        total[k] += block[k]
        block[k] = 0


@compiled
def _load(bits: Bits, row: Floats, form: int) -> None:
    if form != _FP32:
        widen(bits, row, form == _FP16)
        return
    floats = bits.view(np.float32)
    for k in range(len(row)):
        row[k] = floats[k]


@compiled
def _store(row: Floats, bits: Bits, form: int) -> None:
    if form != _FP32:
        narrow(row, bits, form == _FP16)
        return
    floats = bits.view(np.float32)
    for k in range(len(row)):
        floats[k] = row[k]


# Only loops that write nothing may be reordered: the others pick a vector or a scalar form by their operands'
# addresses, which would make a sum differ from run to run.
@compiled_in_any_order
def _sum(row: Floats) -> float:
    total: float = float32(0)
    for k in range(len(row)):
        total += row[k]
    return total


@compiled_in_any_order
def _dot(a: Floats, b: Floats) -> float:
    total: float = float32(0)
    for k in range(len(a)):
        total += a[k] * b[k]
    return total
