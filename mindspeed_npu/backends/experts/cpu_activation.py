"""The activation times the probability in one compiled pass, for bf16 and fp16.

A 16-bit input has only 65,536 values, so the nonlinearity and its slope are looked up, correctly rounded to fp32.
"""

from functools import cache

import numpy as np
import torch
from numba import float32
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled, compiled_in_any_order
from mindspeed_npu.backends.cpu_floats import Bits, Floats, array_of, narrow, widen
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.experts import portable


def _too_wide(first: Tensor, *_: object) -> str | None:
    return None if first.element_size() == 2 else "the compiled activation takes 16-bit floats"


@unless(_too_wide)
def activate(hidden: Tensor, probs: Tensor | None, activation: str) -> Tensor:
    out = hidden.new_empty(hidden.shape[0], hidden.shape[1] // (2 if activation in portable.GATED else 1))
    values, _ = _tables(activation, hidden.dtype)
    _forward(_rows(hidden), _scales(probs, len(hidden)), values, array_of(out), hidden.dtype == torch.float16)
    return out


@unless(_too_wide)
def activate_backward(
    grad: Tensor, hidden: Tensor, probs: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None]:
    grad_hidden, grad_probs = hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), dtype=torch.float32)
    _backward(
        _rows(grad),
        _rows(hidden),
        _scales(probs, len(hidden)),
        *_tables(activation, hidden.dtype),
        array_of(grad_hidden),
        array_of(grad_probs),
        hidden.dtype == torch.float16,
        activation == "squared_relu",
    )
    return grad_hidden, None if probs is None else grad_probs


def _rows(tensor: Tensor) -> Bits:
    return array_of(tensor.contiguous())


def _scales(probs: Tensor | None, rows: int) -> Floats:
    return np.ones(rows, np.float32) if probs is None else array_of(probs.float().resolve_neg().contiguous())


@cache
def _tables(activation: str, dtype: torch.dtype) -> tuple[Floats, Floats]:
    x = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16).view(np.int16)).view(dtype).double()
    value, slope = portable.nonlinearity(x, activation), portable.slope(x, activation)
    return value.float().numpy().copy(), slope.float().numpy().copy()


@compiled
def _forward(hidden: Bits, probs: Floats, values: Floats, out: Bits, fp16: bool) -> None:
    rows, width = out.shape
    up, product = np.ones(width, np.float32), np.empty(width, np.float32)
    for row in range(rows):
        gate, prob = hidden[row], probs[row]
        if hidden.shape[1] > width:
            widen(gate[width:], up, fp16)
        for i in range(width):
            product[i] = values[gate[i]] * up[i] * prob
        narrow(product, out[row], fp16)


@compiled
def _backward(
    grad: Bits,
    hidden: Bits,
    probs: Floats,
    values: Floats,
    slopes: Floats,
    grad_hidden: Bits,
    grad_probs: Floats,
    fp16: bool,
    rectified: bool,
) -> None:
    rows, width = grad.shape
    gated = hidden.shape[1] > width
    up, incoming = np.ones(width, np.float32), np.empty(width, np.float32)
    grad_gate, grad_up, terms = np.empty_like(up), np.empty_like(up), np.empty_like(up)
    for row in range(rows):
        gate, prob = hidden[row], probs[row]
        widen(grad[row], incoming, fp16)
        if gated:
            widen(gate[width:], up, fp16)
        for i in range(width):
            value, slope, scaled = values[gate[i]], slopes[gate[i]], incoming[i] * prob
            grad_gate[i] = float32(0) if rectified and slope == 0 else scaled * up[i] * slope
            grad_up[i] = scaled * value
            terms[i] = incoming[i] * (value * up[i])
        narrow(grad_gate, grad_hidden[row, :width], fp16)
        if gated:
            narrow(grad_up, grad_hidden[row, width:], fp16)
        grad_probs[row] = _sum(terms)


@compiled_in_any_order
def _sum(terms: Floats) -> float:
    total: float = float32(0)
    for i in range(len(terms)):
        total += terms[i]
    return total
