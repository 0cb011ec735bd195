"""Token permute and unpermute by a routing map, and their gradients.

Without padding every token has k experts, and `indices[t * k + j]` is the row of its j-th copy. With `drop_and_pad`
every expert has equally many rows, its own tokens first, and `indices[r]` is the token of row r.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.limits import FLOATS, Limits

_TOP_K_LIMIT = 512
_SIZE_LIMIT = 16_777_215


def _limits(name: str, operand: str, rows: Tensor) -> Limits:
    limits = Limits(f"npu_moe_token_{name}")
    limits.chips("a2", "a3")
    limits.dtype(operand, rows, FLOATS)
    limits.axes(operand, rows, 2, 2)
    return limits


def _check_map(limits: Limits, routing_map: Tensor | None, tokens: int, rows: int, padded: bool) -> Tensor:
    limits.require(routing_map is not None, "probs need routing_map")
    assert routing_map is not None
    limits.dtype("routing_map", routing_map, (torch.bool, torch.int8))
    limits.axes("routing_map", routing_map, 2, 2)
    limits.require(len(routing_map) == tokens, "routing_map must have a row for each token")
    limits.require(max(routing_map.shape) < _SIZE_LIMIT, "there must be fewer than 16,777,215 tokens and experts")
    routed = routing_map.bool()
    is_even = (routed.sum(1) == rows // max(tokens, 1)).all()
    limits.require(padded or is_even, "without drop_and_pad, every token must have num_out_tokens / tokens experts")
    return routed


def _sources(limits: Limits, indices: Tensor, tokens: int, rows: int, padded: bool) -> Tensor:
    """Each row's token."""
    limits.dtype("sorted_indices", indices, (torch.int32,))
    limits.shape("sorted_indices", indices, (rows,))
    if padded:
        limits.require(((indices >= 0) & (indices < tokens)).all(), "sorted_indices must be tokens")
        return indices.long()
    top_k = rows // max(tokens, 1)
    limits.require(top_k * tokens == rows and top_k < _TOP_K_LIMIT, "every token must have k rows, with k below 512")
    in_order, slots = indices.sort()
    limits.require((in_order == torch.arange(rows)).all(), "sorted_indices must name every row once")
    return slots // max(top_k, 1)


def _experts(routed: Tensor, rows: int, padded: bool) -> Tensor:
    """Each row's expert."""
    experts = routed.shape[1]
    return torch.arange(experts).repeat_interleave(torch.tensor(rows // experts) if padded else routed.sum(0))


def _summed(rows: Tensor, sources: Tensor, tokens: int) -> Tensor:
    return torch.zeros(tokens, rows.shape[1], dtype=torch.float32).index_add_(0, sources, rows.float())


@models("npu_moe_token_permute_with_routing_map")
def permute(
    tokens: Tensor,
    routing_map: Tensor,
    *,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor]:
    limits = _limits("permute_with_routing_map", "tokens", tokens)
    rows = len(tokens) if num_out_tokens is None else num_out_tokens
    routed = _check_map(limits, routing_map, len(tokens), rows, drop_and_pad)
    limits.require(0 <= rows <= routed.numel(), "num_out_tokens must be from 0 to tokens x experts")
    if drop_and_pad:
        own_first = routed.t().byte().argsort(dim=1, descending=True, stable=True)
        sources = indices = own_first[:, : rows // routed.shape[1]].flatten()
    else:
        limits.require(rows // max(len(tokens), 1) < _TOP_K_LIMIT, "k must be below 512")
        sources = routed.t().nonzero()[:, 1]
        indices = sources.argsort(stable=True)
    if probs is None:
        return tokens[sources], None, indices
    limits.dtype("probs", probs, (tokens.dtype,))
    limits.shape("probs", probs, routed.shape)
    return tokens[sources], probs[sources, _experts(routed, rows, drop_and_pad)], indices


@models("npu_moe_token_permute_with_routing_map_grad")
def permute_grad(
    grad: Tensor, grad_probs: Tensor | None, indices: Tensor, routing_map: Tensor, experts: int, tokens: int, pad: bool
) -> tuple[Tensor, Tensor | None]:
    limits = _limits("permute_with_routing_map_grad", "permuted_token_out_grad", grad)
    sources = _sources(limits, indices, tokens, len(grad), pad)
    if grad_probs is None:
        return _summed(grad, sources, tokens), None
    limits.dtype("probs_grad", grad_probs, (grad.dtype,))
    limits.shape("probs_grad", grad_probs, (len(grad),))
    limits.shape("routing_map", routing_map, (tokens, experts))
    pairs = sources, _experts(_check_map(limits, routing_map, tokens, len(grad), pad), len(grad), pad)
    return _summed(grad, sources, tokens), grad_probs.new_zeros(tokens, experts).index_put_(pairs, grad_probs)


@models("_npu_moe_token_unpermute_with_routing_map")
def unpermute(
    rows: Tensor,
    indices: Tensor,
    restore_shape: Sequence[int],
    *,
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Also returns what backward needs: with padding, the rows in the order of their tokens, and those tokens."""
    limits, tokens = _limits("unpermute_with_routing_map", "permuted_tokens", rows), restore_shape[0]
    limits.require(restore_shape[1] == rows.shape[1], "restore_shape must have the width of permuted_tokens")
    sources, used = _sources(limits, indices, tokens, len(rows), drop_and_pad), None
    if probs is not None:
        routed = _check_map(limits, routing_map, tokens, len(rows), drop_and_pad)
        limits.dtype("probs", probs, (rows.dtype,))
        limits.shape("probs", probs, routed.shape)
        weights = probs[sources, _experts(routed, len(rows), drop_and_pad)]
        rows, used = rows.float() * weights[:, None], weights if drop_and_pad else probs[routed]
    token_of, row_of = sources.sort(stable=True) if drop_and_pad else (None, None)
    return _summed(rows, sources, tokens), row_of, token_of, used


@models("npu_moe_token_unpermute_with_routing_map_grad")
def unpermute_grad(
    grad: Tensor,
    row_of: Tensor,
    token_of: Tensor,
    routing_map: Tensor | None,
    rows: Tensor | None,
    probs: Tensor | None,
    pad: bool,
    restore_shape: Sequence[int],
) -> tuple[Tensor, Tensor | None]:
    limits, count = _limits("unpermute_with_routing_map_grad", "unpermuted_tokens_grad", grad), len(row_of)
    limits.shape("unpermuted_tokens_grad", grad, tuple(restore_shape))
    sources = _sources(limits, token_of[row_of.argsort()] if pad else row_of, len(grad), count, pad)
    if probs is None:
        return grad[sources], None
    limits.require(rows is not None, "probs need permuted_tokens")
    assert rows is not None
    pairs = sources, _experts(_check_map(limits, routing_map, len(grad), count, pad), count, pad)
    copies = grad[sources].float()
    return copies * probs[pairs][:, None], copies.new_zeros(probs.shape).index_put_(pairs, (copies * rows).sum(1))
