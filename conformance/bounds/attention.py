"""The legal error of `attend`, `rotate` and `swiglu`, and of their gradients.

A kernel may store in the operands' dtype the result of each matmul and of each elementwise product, the softmax's
weights before and after they are normalized, the sines and cosines, and the sigmoid. All else, and every sum, is fp32.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from conformance.bounds.arithmetic import Bounded
from conformance.bounds.grouped_mlp import nonlinearity
from conformance.tolerances import LIBRARY_ROUNDINGS, SOFTMAX_EXP_ROUNDINGS, WORKING_DTYPE, WORKING_ROUNDOFF


def attend_bounds(
    inputs: Mapping[str, Tensor], visible: Tensor, scale: float, upstream: Tensor, dropout: Tensor | None = None
) -> dict[str, Bounded]:
    """Bounds of "output" and of each "<input>.grad", for the inputs query, key and value.

    `visible` [B, N, S, K] shows each query at least one key. `dropout` holds the factor of each weight.
    """
    dtype, heads, groups = upstream.dtype, upstream.shape[2], inputs["key"].shape[2]

    def by_head(tensor: Tensor) -> Bounded:
        return Bounded.exact(tensor.permute(1, 2, 0, 3).repeat_interleave(heads // tensor.shape[2], dim=1))

    def where_seen(part: Bounded) -> Bounded:
        return part.moved(lambda tensor: tensor.where(visible, 0))

    def dropped(part: Bounded) -> Bounded:
        return part if dropout is None else (part * Bounded.exact(dropout).rounded(dtype)).rounded(dtype)

    def by_token(part: Bounded) -> Bounded:
        return part.rounded(dtype).moved(lambda tensor: tensor.permute(2, 0, 1, 3))

    def by_group(part: Bounded) -> Bounded:
        return by_token(part.rounded(dtype).moved(lambda tensor: tensor.unflatten(1, (groups, -1))).sum(2))

    query, key, value, grad = map(by_head, (inputs["query"], inputs["key"], inputs["value"], upstream))
    # The scale may multiply the query, or the scores before or after they are stored.
    scores = _either(
        (query * scale).rounded(dtype) @ key.transposed(), (query @ key.transposed()).rounded(dtype) * scale
    )
    weights = where_seen(_softmax(scores.rounded(dtype), visible).rounded(dtype, 2))
    applied = where_seen(dropped(weights))
    output = (applied @ value).rounded(dtype)

    grad_weights = where_seen(dropped((grad @ value.transposed()).rounded(dtype)))
    # A kernel without the weights at hand takes this sum from the stored output.
    shift = _either(*(terms.rounded(dtype).sum(3, keepdim=True) for terms in (weights * grad_weights, grad * output)))
    grad_scores = where_seen(((weights * (grad_weights - shift)).rounded(dtype) * scale).rounded(dtype))
    return {
        "output": by_token(applied @ value),
        "query.grad": by_token(grad_scores @ key),
        "key.grad": by_group(grad_scores.transposed() @ query),
        "value.grad": by_group(applied.transposed() @ grad),
    }


def _softmax(scores: Bounded, visible: Tensor) -> Bounded:
    """A weight is largest if its own score errs upwards and its denominator's downwards: backward recomputes it."""
    keys = visible.shape[-1]
    largest = scores.magnitude.where(visible, 0).amax(3, keepdim=True) + math.log(keys)
    # What is subtracted from the scores, be it their maximum or the logarithm of the denominator, is held in fp32.
    error = (scores.error + LIBRARY_ROUNDINGS * WORKING_ROUNDOFF * largest).where(visible, 0)
    exact = scores.value.where(visible, -math.inf)
    weights = exact.softmax(3)
    most, least = ((exact + e - (exact - e).logsumexp(3, keepdim=True)).exp() for e in (error, -error))
    bounded = Bounded(weights, torch.maximum(most - weights, weights - least))
    # An exponential above the line and one below, the denominator's sum, and the division.
    return bounded.rounded(WORKING_DTYPE, 2 * SOFTMAX_EXP_ROUNDINGS + keys + LIBRARY_ROUNDINGS)


def _either(one: Bounded, other: Bounded) -> Bounded:
    """One quantity, computed in either of two ways."""
    return Bounded(one.value, torch.maximum(one.error, other.error))


def rotate_bounds(x: Tensor, angles: Tensor, interleaved: bool, scale: float, upstream: Tensor) -> dict[str, Bounded]:
    """The scale may multiply the tables or the result. Features beyond the pairs only move."""
    dtype, pairs = x.dtype, angles.shape[-1]
    places = torch.arange(2 * pairs)
    first, second = (places[::2], places[1::2]) if interleaved else (places[:pairs], places[pairs:])
    order = torch.cat([first, second, torch.arange(2 * pairs, x.shape[-1])]).argsort()
    tables = [Bounded.exact(angles).through(wave, curvature=1, terms=1) for wave in (torch.cos, torch.sin)]

    def turned(tensor: Tensor, cos: Bounded, sin: Bounded) -> Bounded:
        def mixed(a: Bounded, b: Bounded, factor: float) -> Bounded:
            one, other = (
                (part * (table * factor).rounded(dtype)).rounded(dtype) for part, table in ((a, cos), (b, sin))
            )
            return (one + other).rounded(dtype)

        a, b, rest = (Bounded.exact(tensor[..., part]) for part in (first, second, slice(2 * pairs, None)))
        halves = [mixed(*pair, scale) for pair in ((a, -b), (b, a))]
        if scale != 1:
            late = [(mixed(*pair, 1.0) * scale).rounded(dtype) for pair in ((a, -b), (b, a))]
            halves = list(map(_either, halves, late))
        return Bounded.cat([*halves, rest], dim=-1).moved(lambda each: each[..., order])

    return {"output": turned(x, *tables), "x.grad": turned(upstream, tables[0], -tables[1])}


def swiglu_bounds(x: Tensor, upstream: Tensor) -> dict[str, Bounded]:
    def times(left: Bounded, right: Bounded) -> Bounded:
        return (left * right).rounded(x.dtype)

    gate, up, grad = map(Bounded.exact, (*x.tensor_split(2, dim=-1), upstream))
    value, slope = (part.rounded(x.dtype) for part in nonlinearity(gate, "swiglu", x.dtype))
    grads = [times(times(grad, up), slope), times(grad, value)]
    return {"output": times(value, up), "x.grad": Bounded.cat(grads, dim=-1)}
