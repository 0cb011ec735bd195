"""The activation times the probability in one compiled pass, for bf16 and fp16.

A 16-bit input has only 65,536 values, so the nonlinearity and its slope are looked up, correctly rounded to fp32.
That is also faster than a polynomial.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled
from mindspeed_npu.backends.cpu_floats import Array, Floats, array_of, read, values_of, write
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.experts import portable
from mindspeed_npu.backends.threads import in_parts
from mindspeed_npu.backends.tracing import LANES, Code, Memory, compiled_inline
from mindspeed_npu.backends.vectors import FLOAT, Value


def _too_wide(first: Tensor, *_: object) -> str | None:
    return None if first.element_size() == 2 else "the compiled activation takes 16-bit floats"


@unless(_too_wide)
def activate(hidden: Tensor, probs: Tensor | None, activation: str) -> Tensor:
    out = hidden.new_empty(hidden.shape[0], hidden.shape[1] // (2 if activation in portable.GATED else 1))
    source, scales, target = values_of(hidden), _scales(probs, len(hidden)), array_of(out)
    values, _ = _tables(activation, hidden.dtype)
    in_parts(lambda part: _forward(source[part], scales[part], values, target[part]), len(out), 2 * source[0].nbytes)
    return out


@unless(_too_wide)
def activate_backward(
    grad: Tensor, hidden: Tensor, probs: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None]:
    grad_hidden, grad_probs = hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), dtype=torch.float32)
    arrays = values_of(grad), values_of(hidden), _scales(probs, len(hidden)), *map(array_of, (grad_hidden, grad_probs))
    (_, pairs), rectified = _tables(activation, hidden.dtype), activation == "squared_relu"
    in_parts(lambda part: _backward(pairs, rectified, *(a[part] for a in arrays)), len(grad), 3 * arrays[1][0].nbytes)
    return grad_hidden, None if probs is None else grad_probs


def _scales(probs: Tensor | None, rows: int) -> Floats:
    return np.ones(rows, np.float32) if probs is None else values_of(probs.float())


@cache
def _tables(activation: str, dtype: torch.dtype) -> tuple[Floats, Array]:
    """The values, and each value with its slope in 64 bits, which one load fetches."""
    x = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16).view(np.int16)).view(dtype).double()
    pairs = torch.stack([portable.nonlinearity(x, activation), portable.slope(x, activation)], 1).float().numpy()
    return pairs[:, 0].copy(), pairs.view(np.uint64).copy()


@compiled
def _forward(hidden: Array, probs: Floats, values: Floats, out: Array) -> None:
    _forward_loop(len(out), out.shape[1], hidden.shape[1], hidden, probs, values, out)


@compiled
def _backward(
    pairs: Array, rectified: bool, grad: Array, hidden: Array, probs: Floats, grad_hidden: Array, grad_probs: Floats
) -> None:
    _backward_loop(
        len(grad), grad.shape[1], hidden.shape[1], pairs, rectified, grad, hidden, probs, grad_hidden, grad_probs
    )


@compiled_inline
def _forward_loop(
    code: Code, rows: Value, width: Value, projected: Value, hidden: Memory, probs: Memory, values: Memory, out: Memory
) -> None:
    gated = projected > width
    for row in code.range(rows):
        gate, prob = hidden + row * projected, probs[row]
        # Without a gate this is the same row again, which is read and not used.
        ups = gate + (projected - width)
        for at in code.spans(width):
            (gate + projected).prefetch(at)
            (ups + projected).prefetch(at)
            write(out + row * width, at, values.gather(gate[at]) * read(ups, at).where(gated, 1.0) * prob)


@compiled_inline
def _backward_loop(
    code: Code,
    rows: Value,
    width: Value,
    projected: Value,
    pairs: Memory,
    rectified: Value,
    grad: Memory,
    hidden: Memory,
    probs: Memory,
    grad_hidden: Memory,
    grad_probs: Memory,
) -> None:
    gated = projected > width
    for row in code.range(rows):
        gate, grad_gate, prob, total = hidden + row * projected, grad_hidden + row * projected, probs[row], code.total()
        ups = gate + (projected - width)
        for at in code.spans(width):
            (gate + projected).prefetch(at)
            (ups + projected).prefetch(at)
            value, slope = pairs.gather(gate[at]).reinterpreted(FLOAT, 2 * LANES).deinterleaved()
            incoming, up = read(grad + row * width, at), read(ups, at).where(gated, 1.0)
            scaled = incoming * prob
            # As in torch's ReLU, a closed unit passes nothing on, not even NaN.
            write(grad_gate, at, (scaled * up * slope).where((rectified == 0) | (slope != 0.0), 0.0))
            with code.when(gated):
                write(grad_gate + width, at, scaled * value)
            total.add(incoming * (value * up), at)
        grad_probs[row] = total.value.sum()
