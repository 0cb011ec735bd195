"""The legal error of `moe_block`: that of `grouped_mlp` on the sorted rows, and of each token's sum over its rows.

Those sums may be taken in any order, and every partial one stored in the tokens' dtype, as `index_add_` does.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from conformance.bounds.arithmetic import Bounded
from conformance.bounds.grouped_mlp import grouped_mlp_bounds


def moe_block_bounds(inputs: Mapping[str, Tensor], activation: str, upstream: Tensor) -> dict[str, Bounded]:
    """Bounds of "output" and of each "<input>.grad", for the inputs tokens, w1, w2, routing and probs."""
    tokens, routing, probs = inputs["tokens"], inputs["routing"], inputs["probs"]
    experts = range(len(inputs["w1"]))
    is_map = routing.dtype == torch.bool
    chosen = [(routing & (torch.arange(len(experts)) == e) if is_map else routing == e).nonzero() for e in experts]
    token, column = torch.cat(chosen).unbind(1)
    rows = {"tokens": tokens[token], "w1": inputs["w1"], "w2": inputs["w2"], "probs": probs[token, column]}
    bounds = grouped_mlp_bounds(rows, list(map(len, chosen)), activation, upstream[token])
    for name in ("output", "tokens.grad"):
        bounds[name] = summed(bounds[name], token, tokens.shape, tokens.dtype)
    zeros = torch.zeros(probs.shape, dtype=torch.float64)
    bounds["probs.grad"] = bounds["probs.grad"].moved(lambda values: zeros.index_put((token, column), values))
    return bounds


def summed(terms: Bounded, targets: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Bounded:
    """Adds each term to its target in any order, rounding every partial sum to `dtype`."""

    def add(values: Tensor) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64).index_add_(0, targets, values)

    longest = int(targets.bincount(minlength=1).max())
    return Bounded(add(terms.value), Bounded(add(terms.value.abs()), add(terms.error)).rounded(dtype, longest).error)
