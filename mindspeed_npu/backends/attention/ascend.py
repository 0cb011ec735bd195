"""Attention's kernels on the vendor's operators."""

from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor

from mindspeed_npu.autograd.first_order import first_order_result
from mindspeed_npu.backends.ascend_operators import objection
from mindspeed_npu.backends.attention.portable import rotary_tables
from mindspeed_npu.backends.attention.sight import Sight
from mindspeed_npu.backends.dispatch import unless

_WHOLE_MASK, _CAUSAL_FROM_THE_END, _BAND = 1, 3, 4
_COMPRESSED_MASK_SIDE = 2048
_MOST_SEQUENCES = 1024


@cache
def compressed_mask(device: torch.device) -> Tensor:
    """What the causal and band modes take at any length. Without it the operator ignores the mode."""
    with torch.inference_mode(False):
        places = torch.arange(_COMPRESSED_MASK_SIDE, dtype=torch.int32, device=device)
        return places > places[:, None]


def _against_attending(query: Tensor, key: Tensor, value: Tensor, sight: Sight, *_: float) -> str | None:
    name = "npu_fusion_attention (packed)" if _is_packed(sight) else "npu_fusion_attention"
    return objection(name, query, key, value)


@unless(_against_attending)
def attend(query: Tensor, key: Tensor, value: Tensor, sight: Sight, scale: float, dropout: float) -> Tensor:
    queries, samples, heads, _ = query.shape
    terms = {"scale": scale, "keep_prob": 1 - dropout, **_masking(sight, query, len(key))}
    if _is_packed(sight):
        tokens = [each.transpose(0, 1).flatten(0, 1) for each in (query, key, value)]
        packed = _attend_packed(tokens, sight.ends(), terms)
        return torch.unflatten(packed, 0, (samples, queries)).transpose(0, 1).contiguous()
    operands = [each.flatten(2) for each in (query, key, value)]
    return torch.unflatten(_fusion_attention(operands, heads, "SBH", **terms), 2, (heads, -1))


def _fusion_attention(operands: list[Tensor], heads: int, layout: str, **terms: Any) -> Tensor:
    context = torch_npu.npu_fusion_attention(*operands, heads, layout, **terms)[0]
    return first_order_result("attend", context, *operands)


def _is_packed(sight: Sight) -> bool:
    return sight.documents is not None and sight.mask is None


def _masking(sight: Sight, query: Tensor, keys: int) -> dict[str, Any]:
    if sight.mask is not None:
        hidden = sight.hidden(len(query), keys, query.device)
        # A mask for each head must be one for each sample too.
        hidden = hidden if hidden.shape[1] == 1 else hidden.expand(query.shape[1], -1, -1, -1)
        return {"atten_mask": hidden.contiguous(), "sparse_mode": _WHOLE_MASK}
    if sight.before is None and sight.after is None:
        return {}
    if sight.before is None and sight.after == 0:
        return {"atten_mask": compressed_mask(query.device), "sparse_mode": _CAUSAL_FROM_THE_END}
    before, after = (keys if side is None else side for side in (sight.before, sight.after))
    band = {"pre_tockens": before, "next_tockens": after}
    return {"atten_mask": compressed_mask(query.device), "sparse_mode": _BAND, **band}


def _attend_packed(tokens: list[Tensor], ends: list[int], terms: dict[str, Any]) -> Tensor:
    """One call, unless there are more documents than the operator takes."""
    contexts, start = [], 0
    for first in range(0, len(ends), _MOST_SEQUENCES):
        own = [end - start for end in ends[first : first + _MOST_SEQUENCES]]
        operands = [each[start : start + own[-1]] for each in tokens]
        lengths = {"actual_seq_qlen": own, "actual_seq_kvlen": own}
        contexts.append(_fusion_attention(operands, tokens[0].shape[1], "TND", **lengths, **terms))
        start += own[-1]
    return contexts[0] if len(contexts) == 1 else torch.cat(contexts)


def _against_rotating(x: Tensor, angles: Tensor, interleaved: bool, _: float) -> str | None:
    name = "npu_rotary_mul (interleaved)" if interleaved else "npu_rotary_mul"
    return objection(name, x, angle_samples=angles.shape[1])


@unless(_against_rotating)
def rotate(x: Tensor, angles: Tensor, interleaved: bool, scale: float) -> Tensor:
    # The tables must lie within [-1, 1], and YaRN's scale is above 1.
    fits = abs(scale) <= 1
    cos, sin = rotary_tables(angles, interleaved, scale if fits else 1.0, x.dtype)
    # Without the mode where it is the default, for releases of torch_npu that have no other.
    turned: Tensor = torch_npu.npu_rotary_mul(x.contiguous(), cos, sin, *(["interleave"] if interleaved else []))
    return turned if fits else turned.mul_(scale)
