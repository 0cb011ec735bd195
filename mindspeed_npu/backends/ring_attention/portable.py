"""Ring attention's kernels in torch operators.

Shapes: S queries, K keys, B samples, N heads, G key and value heads, R = N / G, D and V features of a head.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

# 64 MiB in fp32, however long the block.
_SCORES_AT_ONCE = 2**24


def attend_block(
    query: Tensor, key: Tensor, value: Tensor, ends: Sequence[int] | None, scale: float, dropout: float
) -> tuple[Tensor, Tensor, Any]:
    """Attends with `query` [S, B, N, D] to `key` [K, B, G, D] and `value` [K, B, G, V], none of them empty.

    Without `ends`, every query sees every key. With it, queries and keys are the same tokens, and attention is causal
    within the documents that end there; several documents need B = 1.
    Returns the context [S, B, N, V], in fp32 the logarithm of each softmax's denominator [S, B, N], and what lets
    the same backend draw the same dropout again.
    """
    draw = _generator_state(query.device) if dropout else None
    q, k, v = _by_group(query, key), key.float(), value.float()
    context, log_sums = q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1])
    for queries, keys, scores in _tiles(q, k, ends, scale):
        log_sums[queries] = scores.logsumexp(-1)
        weights = scores.sub_(log_sums[queries, ..., None]).exp_()
        if dropout:
            weights *= _kept(weights, dropout, None)
        context[queries] = torch.einsum("sbgrk,kbgv->sbgrv", weights, v[keys])
    return context.flatten(2, 3), log_sums.flatten(2), draw


def attend_block_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Sequence[int] | None,
    scale: float,
    dropout: float,
    draw: Any,
    context: Tensor,
    log_sums: Tensor,
    grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """This block's part of the gradients of query, key and value. `context` and `log_sums` are those of all blocks."""
    k, v = key.float(), value.float()
    generator = torch.Generator(query.device).set_state(draw) if dropout else None
    q, context, log_sums, grad = (_by_group(each, key) for each in (query, context, log_sums[..., None], grad))
    expected = (grad * context).sum(-1, keepdim=True)
    grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for queries, keys, scores in _tiles(q, k, ends, scale):
        weights = scores.sub_(log_sums[queries]).exp_()
        grad_weights = torch.einsum("sbgrv,kbgv->sbgrk", grad[queries], v[keys])
        kept = _kept(weights, dropout, generator) if dropout else 1.0
        grad_scores = grad_weights.mul_(kept).sub_(expected[queries]).mul_(weights).mul_(scale)
        grad_q[queries] = torch.einsum("sbgrk,kbgd->sbgrd", grad_scores, k[keys])
        grad_k[keys] += torch.einsum("sbgrk,sbgrd->kbgd", grad_scores, q[queries])
        grad_v[keys] += torch.einsum("sbgrk,sbgrv->kbgv", weights.mul_(kept), grad[queries])
    return grad_q.flatten(2, 3), grad_k, grad_v


def _generator_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _kept(weights: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor:
    """Each weight's factor."""
    draws = torch.rand(weights.shape, generator=generator, dtype=torch.float32, device=weights.device)
    return (draws >= dropout).float() / (1 - dropout)


def _by_group(x: Tensor, key: Tensor) -> Tensor:
    """[S, B, N, ...] as [S, B, G, R, ...], in fp32."""
    return x.float().reshape(*x.shape[:2], key.shape[2], -1, x.shape[3])


def _tiles(q: Tensor, k: Tensor, ends: Sequence[int] | None, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    """Runs of queries, each with the keys that it may see and its scores [S, B, G, R, K]."""
    height = max(_SCORES_AT_ONCE // (q.shape[1:4].numel() * len(k)), 1)
    for start, end in pairwise([0, *(ends or [len(q)])]):
        for first in range(start, end, height):
            queries = slice(first, min(first + height, end))
            keys = slice(start, queries.stop) if ends else slice(None)
            scores = torch.einsum("sbgrd,kbgd->sbgrk", q[queries], k[keys]).mul_(scale)
            if ends:
                places = torch.arange(start, queries.stop, dtype=torch.int32, device=q.device)
                scores.masked_fill_(places > places[first - start :].view(-1, 1, 1, 1, 1), -torch.inf)
            yield queries, keys, scores
