"""The legal error of `grouped_mlp` and of its gradients.

A kernel may store in the tokens' dtype the result of each matmul, the probability, the sigmoid or normal distribution
inside the activation, the activation's slope, and each elementwise product. All else, and every sum, is fp32.
The probability may multiply the input of the second matmul or its result.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from conformance.bounds.arithmetic import Bounded

# The largest second derivatives, rounded up: of the sigmoid, the normal distribution, SiLU's slope and GELU's slope.
_SIGMOID_CURVATURE, _NORMAL_CURVATURE, _SILU_SLOPE_CURVATURE, _GELU_SLOPE_CURVATURE = 0.1, 0.25, 0.31, 0.8


def grouped_mlp_bounds(
    inputs: Mapping[str, Tensor | None], counts: Sequence[int], activation: str, upstream: Tensor
) -> dict[str, Bounded]:
    """Bounds of "output" and of each "<input>.grad", for the inputs tokens, w1, w2 and probs."""
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    dtype = given["tokens"].dtype
    tokens, w1, w2 = (Bounded.exact(given[name]) for name in ("tokens", "w1", "w2"))
    probs = Bounded.exact(given["probs"])[:, None].rounded(dtype) if "probs" in given else None
    grad_output, runs = Bounded.exact(upstream), [slice(*ends) for ends in pairwise([0, *accumulate(counts)])]

    def times(left: Bounded, right: Bounded | None) -> Bounded:
        return left if right is None else (left * right).rounded(dtype)

    def project(rows: Bounded, weights: Bounded) -> Bounded:
        return _project(rows, weights, runs).rounded(dtype)

    hidden, width = project(tokens, w1), w2.value.shape[1]
    gate, up = hidden[:, :width], hidden[:, width:] if activation in ("swiglu", "geglu") else None
    value, slope = (part.rounded(dtype) for part in nonlinearity(gate, activation, dtype))
    inner, grad_weighted = times(value, up), project(grad_output, w2.transposed())
    weighted = times(inner, probs)
    bounds = {"output": project(weighted, w2), "w2.grad": _weight_grad(weighted, grad_output, runs).rounded(dtype)}
    grad_inner = times(grad_weighted, probs)

    if probs is not None:
        unweighted_output, grad_unweighted = project(inner, w2), times(grad_output, probs)
        grad_probs = _either(times(grad_weighted, inner).sum(1), times(grad_output, unweighted_output).sum(1))
        grad_inner = _either(grad_inner, project(grad_unweighted, w2.transposed()))
        bounds = {
            "output": _either(bounds["output"], times(unweighted_output, probs)),
            "w2.grad": _either(bounds["w2.grad"], _weight_grad(inner, grad_unweighted, runs).rounded(dtype)),
            "probs.grad": grad_probs.rounded(dtype).rounded(given["probs"].dtype),
        }

    grad_hidden = times(times(grad_inner, up), slope)
    if up is not None:
        grad_hidden = Bounded.cat([grad_hidden, times(grad_inner, value)], dim=1)
    bounds["tokens.grad"] = project(grad_hidden, w1.transposed())
    bounds["w1.grad"] = _weight_grad(tokens, grad_hidden, runs).rounded(dtype)
    return bounds


def _either(one: Bounded, other: Bounded) -> Bounded:
    """One quantity, with the probability applied before the second matmul or after it."""
    return Bounded(one.value, torch.maximum(one.error, other.error))


def _project(rows: Bounded, weights: Bounded, runs: list[slice]) -> Bounded:
    # The first expert always takes part, so that there is something to join.
    return Bounded.cat([rows[run] @ weights[e] for e, run in enumerate(runs) if e == 0 or run.stop > run.start])


def _weight_grad(rows: Bounded, grad: Bounded, runs: list[slice]) -> Bounded:
    idle = rows[:0].transposed() @ grad[:0]
    return Bounded.stack([rows[run].transposed() @ grad[run] if run.stop > run.start else idle for run in runs])


def nonlinearity(x: Bounded, activation: str, dtype: torch.dtype) -> tuple[Bounded, Bounded]:
    """The activation's function of one variable, and its slope."""
    if activation == "squared_relu":
        rectified = Bounded(x.value.relu(), torch.minimum(x.error, (x.value + x.error).relu()))
        return rectified * rectified, 2 * rectified
    if activation == "swiglu":
        share = x.through(torch.sigmoid, curvature=_SIGMOID_CURVATURE)
        # The usual form of the slope has x (1 - sigmoid(x)), which cancels for positive x.
        slope = x.through(_silu_slope, curvature=_SILU_SLOPE_CURVATURE, terms=1 + x.value.relu())
    else:
        # 1 + erf(x) cancels for negative x.
        share = x.through(torch.special.ndtr, curvature=_NORMAL_CURVATURE, terms=1)
        slope = x.through(_gelu_slope, curvature=_GELU_SLOPE_CURVATURE, terms=1)
    return x * share.rounded(dtype), slope


def _silu_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def _gelu_slope(x: Tensor) -> Tensor:
    return torch.special.ndtr(x) + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)  # type: ignore[no-any-return]
