"""Token permute and unpermute, and their gradients. `places[t * k + j]` is the row of token t's j-th copy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.limits import FLOATS, Limits

_MAX_TOP_K = 512
_INDEX_LIMIT = 16_777_215


def _check(limits: Limits, padded_mode: bool, indices: int, top_k: int) -> None:
    limits.require(not padded_mode, "padded_mode must be False")
    limits.require(top_k <= _MAX_TOP_K, "k must be at most 512")
    limits.require(indices < _INDEX_LIMIT, "there must be fewer than 16,777,215 indices")


@models("npu_moe_token_permute")
def permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    limits = Limits("npu_moe_token_permute")
    limits.dtype("tokens", tokens, (*FLOATS, torch.int8))
    limits.dtype("indices", indices, (torch.int32, torch.int64))
    limits.axes("tokens", tokens, 2, 2)
    limits.axes("indices", indices, 1, 2)
    top_k = indices.shape[1] if indices.dim() == 2 else 1
    _check(limits, padded_mode, indices.numel(), top_k)
    limits.require(len(indices) == len(tokens), "indices must have a row for each token")
    limits.require(((indices >= 0) & (indices < _INDEX_LIMIT)).all(), "indices must be from 0 to 16,777,214")
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // top_k], order.argsort()


def _copies(rows: Tensor, places: Tensor, top_k: int) -> Tensor:
    """[tokens, k, H] in fp32. Copies that `num_out_tokens` cut off are zero."""
    padded = torch.cat([rows.float(), rows.new_zeros(1, rows.shape[1], dtype=torch.float32)])
    return padded[places.long().clamp(max=len(rows))].view(len(places) // top_k, top_k, rows.shape[1])


@models("npu_moe_token_permute_grad_v2")
def permute_grad_v2(
    grad: Tensor, places: Tensor, count: int, dtype: torch.dtype, top_k: int, padded_mode: bool = False
) -> Tensor:
    return _copies(grad, places, top_k).sum(1)


@models("npu_moe_token_permute_grad")
def permute_grad(tokens: Tensor, grad: Tensor, indices: Tensor, places: Tensor, padded_mode: bool = False) -> Tensor:
    return _copies(grad, places, indices.shape[1] if indices.dim() == 2 else 1).sum(1)


@models("npu_moe_token_unpermute")
def unpermute(
    permuted: Tensor,
    places: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    limits = Limits("npu_moe_token_unpermute")
    limits.dtype("permuted_tokens", permuted, FLOATS)
    limits.dtype("sorted_indices", places, (torch.int32,))
    limits.axes("permuted_tokens", permuted, 2, 2)
    limits.axes("sorted_indices", places, 1, 1)
    limits.require(((places >= 0) & (places < len(places))).all(), "sorted_indices must be rows of the permutation")
    if probs is not None:
        limits.axes("probs", probs, 2, 2)
        limits.require(probs.numel() == len(places), "probs must have an entry for each index")
    top_k = 1 if probs is None else probs.shape[1]
    _check(limits, padded_mode, len(places), top_k)
    copies = _copies(permuted, places, top_k)
    return (copies if probs is None else copies * probs.unsqueeze(-1)).sum(1)


@models("_npu_moe_token_unpermute")
def unpermute_for_backward(permuted: Tensor, *rest: object) -> tuple[Tensor, object]:
    def keep(target: Tensor) -> None:
        if target.shape == permuted.shape:
            target.copy_(permuted)

    return unpermute(permuted, *rest), keep  # type: ignore[arg-type]


@models("npu_moe_token_unpermute_grad_v2")
def unpermute_grad_v2(
    grad: Tensor,
    places: Tensor,
    rows: int,
    dtype: torch.dtype,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
    permuted: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    each = grad.float().unsqueeze(1)
    weighted = each if probs is None else each * probs.unsqueeze(-1)
    grad_permuted = each.new_zeros(max(rows, len(places)), grad.shape[1])
    grad_permuted.index_add_(0, places.long(), weighted.flatten(0, 1))
    if probs is None or permuted is None:
        return grad_permuted[:rows], None
    return grad_permuted[:rows], (_copies(permuted, places, probs.shape[1]) * each).sum(-1)


@models("npu_moe_token_unpermute_grad")
def unpermute_grad(
    permuted: Tensor, grad: Tensor, places: Tensor, probs: Tensor | None = None, *_: object
) -> tuple[Tensor, Tensor | None]:
    return unpermute_grad_v2(grad, places, len(permuted), permuted.dtype, probs, permuted=permuted)
