"""The experts of a mixture, one at a time.

Shapes: T tokens, H hidden width, F inner width, E experts.
"""

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from mindspeed_ref.experts.checks import check_arguments

__all__ = ["grouped_mlp"]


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


def _project(rows: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    return torch.cat([own_rows @ weight for own_rows, weight in zip(rows.split(counts), weights, strict=True)])


def _activate(hidden: Tensor, activation: str) -> Tensor:
    if activation == "gelu":
        return gelu(hidden)
    if activation == "squared_relu":
        return relu(hidden).square()
    gate, up = hidden.tensor_split(2, dim=1)
    return (silu(gate) if activation == "swiglu" else gelu(gate)) * up
