"""The experts of a mixture, one at a time.

Shapes: T tokens, H hidden width, F inner width, E experts, K experts a token.
"""

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from mindspeed_ref.experts.checks import check_arguments, check_block

__all__ = ["grouped_mlp", "moe_block"]


def grouped_mlp(
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    tokens_per_expert: Tensor,
    probs: Tensor | None = None,
    *,
    activation: str = "swiglu",
    recompute: bool = False,
) -> Tensor:
    """Returns `(activation(tokens @ w1[e]) * probs) @ w2[e]`, [T, H], where e is each row's expert.

    `tokens` [T, H] is sorted by expert, and `tokens_per_expert` is int64 [E]. `w1` is [E, H, F], or [E, H, 2F] with
    the gate first for "swiglu" and "geglu"; `w2` is [E, F, H]; `probs` [T] may have any float dtype. An expert with
    no tokens gets zero gradients. `recompute` changes no value, so the formula ignores it.
    """
    check_arguments(tokens, w1, w2, tokens_per_expert, probs, activation)
    counts = [*map(int, tokens_per_expert.cpu())]  # on torch 2.7, `tolist` fails under torch.func
    inner = _activate(_project(tokens, w1, counts), activation)
    if probs is not None:
        inner = (inner * probs[:, None]).to(inner.dtype)
    return _project(inner, w2, counts)


def moe_block(
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    routing: Tensor,
    probs: Tensor,
    *,
    top_k: int | None = None,
    activation: str = "swiglu",
    recompute: bool = False,
) -> Tensor:
    """Returns for each of `tokens` [T, H] the sum over its experts e of `(activation(token @ w1[e]) * prob) @ w2[e]`.

    `routing` is int32 or int64 [T, K], in which a number outside 0 to E - 1 means no expert. Or it is a bool map
    [T, E], and `top_k` the most experts that a token has, which is checked only on the host. `probs` has the shape of
    `routing`; where there is no expert it is ignored, and gets a zero gradient. All else is as for `grouped_mlp`.
    """
    check_block(tokens, w1, w2, routing, probs, top_k, activation)
    numbers = torch.arange(len(w1), device=routing.device)
    chosen = numbers.where(routing, -1) if routing.dtype == torch.bool else routing
    expert, token, slot = (chosen == numbers[:, None, None]).nonzero(as_tuple=True)
    # Each slot has a copy of its own, so that no two terms meet before the sum over the slots.
    copies = tokens[:, None].expand(-1, chosen.shape[1], -1)
    counts = expert.cpu().bincount(minlength=len(w1))
    rows = grouped_mlp(copies[token, slot], w1, w2, counts, probs[token, slot], activation=activation)
    return rows.new_zeros(copies.shape).index_put((token, slot), rows).sum(1, dtype=rows.dtype)


def _project(rows: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    return torch.cat([own_rows @ weight for own_rows, weight in zip(rows.split(counts), weights, strict=True)])


def _activate(hidden: Tensor, activation: str) -> Tensor:
    if activation == "gelu":
        return gelu(hidden)
    if activation == "squared_relu":
        return relu(hidden).square()
    gate, up = hidden.tensor_split(2, dim=1)
    return (silu(gate) if activation == "swiglu" else gelu(gate)) * up
