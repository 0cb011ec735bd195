"""The experts' kernels in torch operators.

No operand is empty, and those of a matmul are contiguous, except that a weight may be the transpose of such a tensor:
the caller sees to both. Results are new and contiguous.

Shapes: M rows, K and N features, F inner width, E experts.
"""

import math

import torch
from torch import Tensor

from mindspeed_npu.backends.experts.groups import Groups

GATED = ("swiglu", "geglu")
ACTIVATIONS = (*GATED, "gelu", "squared_relu")


def matmul(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """Multiplies each expert's rows of `x` [M, K] by its `weight` [E, K, N]. A transposed weight makes it dgrad."""
    out = x.new_empty(x.shape[0], weight.shape[2])
    for rows, own_weight, own_out in zip(x.split(groups.counts), weight, out.split(groups.counts), strict=True):
        if len(rows):
            torch.mm(rows, own_weight, out=own_out)
    return out


def wgrad(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    """Returns `x.T @ grad` over each expert's rows of `x` [M, K] and `grad` [M, N]: [E, K, N], zero with no rows."""
    out = x.new_empty(groups.experts, x.shape[1], grad.shape[1])
    for rows, own_grad, own_out in zip(x.split(groups.counts), grad.split(groups.counts), out, strict=True):
        if len(rows):
            torch.mm(rows.t(), own_grad, out=own_out)
        else:
            own_out.zero_()
    return out


def accumulate_wgrad(x: Tensor, grad: Tensor, groups: Groups, main_grad: Tensor) -> None:
    """Adds `wgrad` to `main_grad` [E, K, N], rounding only to the dtype of `main_grad`."""
    for rows, own_grad, total in zip(x.split(groups.counts), grad.split(groups.counts), main_grad, strict=True):
        if len(rows):
            total.addmm_(rows.t().to(total.dtype), own_grad.to(total.dtype))


def activate(hidden: Tensor, probs: Tensor | None, activation: str) -> Tensor:
    """Returns `activation(hidden) * probs[:, None]`, [M, F]. A gated `hidden` is [M, 2F], gate first."""
    gate, up = _widened_halves(hidden, activation)
    inner = nonlinearity(gate, activation)
    if up is not None:
        inner *= up
    if probs is not None:
        inner *= probs[:, None].to(inner.dtype)
    return inner.to(hidden.dtype).contiguous()


def activate_backward(
    grad: Tensor, hidden: Tensor, probs: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of `hidden` and `probs`, given `grad` [M, F]. That of `probs` may have a wider dtype."""
    gate, up = _widened_halves(hidden, activation)
    value, grad, grad_probs = nonlinearity(gate, activation), grad.to(gate.dtype), None
    if probs is not None:
        grad_probs = (grad * (value if up is None else value * up)).sum(1)
        grad = grad * probs[:, None].to(grad.dtype)
    grad_hidden = (grad if up is None else grad * up) * slope(gate, activation)
    if activation == "squared_relu":
        # As in torch's ReLU, a closed unit passes nothing on, not even NaN.
        grad_hidden.masked_fill_(gate <= 0, 0)
    if up is not None:
        grad_hidden = torch.cat([grad_hidden, grad * value], dim=1)
    return grad_hidden.to(hidden.dtype).contiguous(), grad_probs


def nonlinearity(x: Tensor, activation: str) -> Tensor:
    """The activation's function of one variable."""
    if activation == "squared_relu":
        return x.relu().square()
    return x * (x.sigmoid() if activation == "swiglu" else _normal_cdf(x))


def slope(x: Tensor, activation: str) -> Tensor:
    """The derivative of `nonlinearity`."""
    if activation == "squared_relu":
        return 2 * x.relu()
    if activation == "swiglu":
        return x.sigmoid() * (1 + x * (-x).sigmoid())
    return _normal_cdf(x) + x * (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)


def _normal_cdf(x: Tensor) -> Tensor:
    # Not torch's GELU, which a device may serve with the tanh approximation. erfc does not cancel in the left tail.
    return 0.5 * (x * -math.sqrt(0.5)).erfc()


def _widened_halves(hidden: Tensor, activation: str) -> tuple[Tensor, Tensor | None]:
    wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    if activation not in GATED:
        return wide, None
    gate, up = wide.chunk(2, dim=1)
    return gate, up
