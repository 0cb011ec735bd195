"""Ring attention's kernels on the vendor's fused attention, which returns its softmax's maximum and sum."""

from collections.abc import Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from mindspeed_npu.backends.ascend_operators import objection
from mindspeed_npu.backends.attention.ascend import compressed_mask
from mindspeed_npu.backends.dispatch import unless

_CAUSAL_FROM_THE_END = 3
# The operator holds each statistic so many times.
_COPIES = 8


def _against(query: Tensor, key: Tensor, value: Tensor, ends: Sequence[int] | None, *_: object) -> str | None:
    return objection("npu_fusion_attention (packed)" if _is_packed(ends) else "npu_fusion_attention", query, key, value)


@unless(_against)
def attend_block(
    query: Tensor, key: Tensor, value: Tensor, ends: Sequence[int] | None, scale: float, dropout: float
) -> tuple[Tensor, Tensor, Any]:
    operands = (_laid_out(each, ends) for each in (query, key, value))
    terms = {"scale": scale, "keep_prob": 1 - dropout, **_terms(query, ends)}
    context, largest, total, _, seed, offset, numels = torch_npu.npu_fusion_attention(*operands, **terms)
    log_sums = largest[..., 0] + total[..., 0].log()
    if ends and _is_packed(ends):
        log_sums = log_sums.flatten()[_places_of_statistics(query, ends)]
    else:
        log_sums = log_sums.permute(2, 0, 1)
    draw = {"seed": seed, "offset": offset, "numels": numels} if dropout else {}
    return context.view(*query.shape[:3], -1), log_sums.reshape(query.shape[:3]), draw


@unless(_against)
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
    if ends and _is_packed(ends):
        moved = log_sums.new_empty(log_sums.numel())
        log_sums = moved.scatter_(0, _places_of_statistics(query, ends), log_sums.flatten()).view(len(query), -1)
    else:
        log_sums = log_sums.permute(1, 2, 0)
    # The weights are exp(score - maximum) / sum, so the logarithm can stand for both.
    largest = log_sums[..., None].expand(*log_sums.shape, _COPIES).contiguous()
    grad_query, grad_key, grad_value, *_ = torch_npu.npu_fusion_attention_grad(
        *(_laid_out(each, ends) for each in (query, key, value, grad)),
        softmax_max=largest,
        softmax_sum=torch.ones_like(largest),
        attention_in=_laid_out(context, ends),
        scale_value=scale,
        keep_prob=1 - dropout,
        **draw,
        **_terms(query, ends),
    )
    return grad_query.view(query.shape), grad_key.view(key.shape), grad_value.view(value.shape)


def _is_packed(ends: Sequence[int] | None) -> bool:
    return ends is not None and len(ends) > 1


def _laid_out(x: Tensor, ends: Sequence[int] | None) -> Tensor:
    return (x[:, 0] if _is_packed(ends) else x.flatten(2)).contiguous()


def _terms(query: Tensor, ends: Sequence[int] | None) -> dict[str, Any]:
    terms: dict[str, Any] = {"head_num": query.shape[2], "input_layout": "SBH"}
    if ends:
        terms |= {"atten_mask": compressed_mask(query.device), "sparse_mode": _CAUSAL_FROM_THE_END}
    if ends and _is_packed(ends):
        terms |= {"input_layout": "TND", "actual_seq_qlen": list(ends), "actual_seq_kvlen": list(ends)}
    return terms


def _places_of_statistics(query: Tensor, ends: Sequence[int]) -> Tensor:
    """For each token and head, flattened. Packed statistics have the shape [S, N], but each document's are [N, S]."""
    bounds = torch.tensor([0, *ends], device="cpu")
    by_token = torch.stack([bounds[:-1], bounds.diff()], 1).repeat_interleave(bounds.diff(), 0)
    start, length = by_token.pin_memory().to(query.device, non_blocking=True).split(1, dim=1)
    tokens, heads = (torch.arange(query.shape[axis], device=query.device) for axis in (0, 2))
    places: Tensor = start * len(heads) + heads * length + (tokens[:, None] - start)
    return places.flatten()
