"""Fused attention, which goes to torch_npu's binding of the same kernels, and ring attention's merge of two results."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from conformance.against.errors import NoStandInError

# The bindings take everything by position, and torch_npu takes these by name.
_MASKS = ("pse", "padding_mask", "atten_mask")
_BAND = ("keep_prob", "pre_tokens", "next_tokens", "inner_precise")
_LAST = (
    *("prefix", "actual_seq_qlen", "actual_seq_kvlen", "sparse_mode", "gen_mask_parallel", "sync", "pse_type"),
    *("q_start_idx", "kv_start_idx"),
)
_SAVED = ("softmax_max", "softmax_sum", "softmax_in", "attention_in")


@torch.no_grad()
def _vendor(name: str, leading: tuple[Any, ...], names: tuple[str, ...], rest: tuple[Any, ...]) -> tuple[Any, ...]:
    if not hasattr(torch.ops.npu, name):
        raise NoStandInError(f"The stand-in for MindSpeed's fused attention needs a torch-npu that has {name}.")
    return tuple(getattr(torch.ops.npu, name)(*leading, **dict(zip(names, rest, strict=True))))


def npu_fusion_attention_v2(*args: Any) -> tuple[Any, ...]:
    return _vendor("npu_fusion_attention_v2", args[:5], (*_MASKS, "scale", *_BAND, *_LAST), args[5:])


def npu_fusion_attention_grad_v2(*args: Any) -> tuple[Any, ...]:
    """The gradients of query, key, value and pse."""
    names = (*_MASKS, *_SAVED, "scale_value", *_BAND, "seed", "offset", "numels", *_LAST)
    *gradients, dpse = _vendor("npu_fusion_attention_grad_v2", args[:6], names, args[6:])[:4]
    return *gradients, None if args[6] is None else dpse


@torch.no_grad()
def npu_ring_attention_update(
    prev_attn_out: Tensor,
    prev_softmax_max: Tensor,
    prev_softmax_sum: Tensor,
    cur_attn_out: Tensor,
    cur_softmax_max: Tensor,
    cur_softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None = None,
    layout: str = "SBH",
) -> list[Tensor]:
    """Attention over the keys of both. Each statistic comes eight times, and in TND head by head in each sequence."""
    largest = prev_softmax_max.maximum(cur_softmax_max)
    earlier = prev_softmax_sum * (prev_softmax_max - largest).exp()
    later = cur_softmax_sum * (cur_softmax_max - largest).exp()
    total, heads = earlier + later, largest.shape[1]

    def weighted(output: Tensor, part: Tensor) -> Tensor:
        share = (part / total)[..., 0]
        if layout == "SBH":
            return (torch.unflatten(output.float(), -1, (heads, -1)) * share.permute(2, 0, 1)[..., None]).flatten(-2)
        if layout != "TND" or actual_seq_qlen is None:
            raise RuntimeError("npu_ring_attention_update takes SBH, or TND with actual_seq_qlen")
        pieces = [
            share[start:stop].reshape(heads, stop - start).t() for start, stop in pairwise(actual_seq_qlen.tolist())
        ]
        return output.float() * torch.cat(pieces)[..., None]

    merged = weighted(prev_attn_out, earlier) + weighted(cur_attn_out, later)
    return [merged.to(prev_attn_out.dtype), largest, total]
