"""The norms in one pass over memory: a row is read again from the cache, while the next is on its way there."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled
from mindspeed_npu.backends.cpu_floats import Array, Floats, array_of, read, values_of, write
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.norm.portable import gain_of
from mindspeed_npu.backends.threads import in_parts
from mindspeed_npu.backends.tracing import Code, Memory, Span, compiled_inline
from mindspeed_npu.backends.vectors import FLOAT, Value

# Parameter gradients are summed over blocks of this many rows first, so that long sums stay accurate, and so that
# their order does not depend on the threads.
_BLOCK = 64


def _objection(rows: Tensor, *_: object) -> str | None:
    if rows.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return "the compiled norm computes in fp32"
    return None if rows.numel() else "the compiled norm takes no empty input"


@unless(_objection)
def forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, subtract_mean: bool, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    normed, rstd = rows.new_empty(rows.shape), rows.new_empty(len(rows), 1, dtype=torch.float32)
    mean = torch.empty_like(rstd) if subtract_mean else None
    gain = _floats(gain_of(weight, zero_centered))
    shift = np.zeros_like(gain) if bias is None else _floats(bias)
    source, target, rstds = values_of(rows), array_of(normed), array_of(rstd)
    means = None if mean is None else array_of(mean)

    def work(part: slice) -> None:
        _forward(source[part], gain, shift, np.float32(eps), target[part], _part_of(means, part), rstds[part])

    in_parts(work, len(rows), 2 * source[0].nbytes)
    return normed, mean, rstd


@unless(_objection)
def backward(
    grad: Tensor, rows: Tensor, weight: Tensor, mean: Tensor | None, rstd: Tensor, has_bias: bool, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_rows, block_sums = rows.new_empty(rows.shape), np.zeros((-(-len(rows) // _BLOCK), 2, len(weight)), np.float32)
    grads, source, target = values_of(grad), values_of(rows), array_of(grad_rows)
    gain, rstds, means = _floats(gain_of(weight, zero_centered)), _floats(rstd), None if mean is None else _floats(mean)

    def work(part: slice) -> None:
        sums = block_sums[part.start // _BLOCK :]
        _backward(grads[part], source[part], gain, _part_of(means, part), rstds[part], target[part], sums)

    in_parts(work, len(rows), 3 * source[0].nbytes, _BLOCK)
    grad_weight, grad_bias = (rstd.new_empty(len(weight)) for _ in range(2))
    with np.errstate(all="ignore"):
        array_of(grad_weight)[:], array_of(grad_bias)[:] = block_sums.sum(0)
    return grad_rows, grad_weight, grad_bias if has_bias else None


def _floats(vector: Tensor) -> Floats:
    return values_of(vector.float())


def _part_of(means: Floats | None, part: slice) -> Floats | None:
    return None if means is None else means[part]


@compiled
def _forward(
    rows: Array, gain: Floats, bias: Floats, eps: np.float32, normed: Array, means: Floats | None, rstds: Floats
) -> None:
    _forward_loop(len(rows), len(gain), rows, gain, bias, eps, normed, means, rstds)


@compiled
def _backward(
    grads: Array, rows: Array, gain: Floats, means: Floats | None, rstds: Floats, grad_rows: Array, block_sums: Floats
) -> None:
    _backward_loop(len(rows), len(gain), grads, rows, gain, means, rstds, grad_rows, block_sums)


@compiled_inline
def _forward_loop(
    code: Code,
    count: Value,
    width: Value,
    rows: Memory,
    gain: Memory,
    bias: Memory,
    eps: Value,
    normed: Memory,
    means: Memory | None,
    rstds: Memory,
) -> None:
    for m in code.range(count):
        row, out, mean = rows + m * width, normed + m * width, None
        if means is not None:
            total = code.total()
            for at in code.spans(width):
                total.add(read(row, at), at)
            mean = means[m] = total.value.sum() / width.to(FLOAT)
        squares = code.total()
        for at in _spans_fetching(code, width, row):
            centered = _centered(row, at, mean)
            squares.add(centered * centered, at)
        rstd = rstds[m] = (squares.value.sum() / width.to(FLOAT) + eps).sqrt().reciprocal()
        for at in _spans_fetching(code, width, out):
            write(out, at, _centered(row, at, mean) * rstd * gain[at] + bias[at])


@compiled_inline
def _backward_loop(
    code: Code,
    count: Value,
    width: Value,
    grads: Memory,
    rows: Memory,
    gain: Memory,
    means: Memory | None,
    rstds: Memory,
    grad_rows: Memory,
    block_sums: Memory,
) -> None:
    for m in code.range(count):
        incoming, row, out = grads + m * width, rows + m * width, grad_rows + m * width
        grad_gain = block_sums + m // _BLOCK * 2 * width
        grad_bias, mean, rstd = grad_gain + width, None if means is None else means[m], rstds[m]
        along_unit, along_ones = code.total(), code.total()
        for at in _spans_fetching(code, width, incoming, row):
            grad, unit = read(incoming, at), _centered(row, at, mean) * rstd
            scaled = grad * gain[at]
            grad_gain[at] += grad * unit
            grad_bias[at] += grad
            along_unit.add(scaled * unit, at)
            along_ones.add(scaled, at)
        along, level = (total.value.sum() / width.to(FLOAT) for total in (along_unit, along_ones))
        for at in _spans_fetching(code, width, out):
            rest = read(incoming, at) * gain[at] - _centered(row, at, mean) * rstd * along
            write(out, at, (rest if mean is None else rest - level) * rstd)


def _centered(row: Memory, at: Span, mean: Value | None) -> Value:
    return read(row, at) if mean is None else read(row, at) - mean


def _spans_fetching(code: Code, width: Value, *rows: Memory) -> Iterator[Span]:
    for at in code.spans(width):
        for row in rows:
            (row + width * 2).prefetch(at)
        yield at
