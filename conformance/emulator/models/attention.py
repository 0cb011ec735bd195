"""Fused attention, which torch_npu also uses for `scaled_dot_product_attention`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.models.limits import FLOATS, Limits
from conformance.emulator.operators import host_seed
from conformance.emulator.registry import models

_limits = Limits("npu_fusion_attention")
_UNLIMITED = 2**31 - 1
# The order of batch, heads, sequence and head width in each layout, once H is split into heads and width.
_AXES = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}
_FORWARD_ARGUMENTS = (
    *("pse", "padding_mask", "atten_mask", "scale", "keep_prob", "pre_tockens", "next_tockens", "inner_precise"),
    *("prefix", "actual_seq_qlen", "actual_seq_kvlen", "sparse_mode", "gen_mask_parallel", "sync", "softmax_layout"),
    *("sink", "dropout_mask", "seed", "offset"),
)
_UNMODELLED = ("pse", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen", "sink", "dropout_mask")


@dataclass
class _Attention:
    """One call, in fp32 and as [batch, heads, sequence, width], with keys and values repeated for their groups."""

    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor


def _by_head(x: Tensor, layout: str, width: int) -> Tensor:
    return (x.unflatten(-1, (-1, width)) if layout.endswith("H") else x).permute(_AXES[layout]).float()


def _in_layout(x: Tensor, layout: str) -> Tensor:
    x = x.permute([_AXES[layout].index(axis) for axis in range(4)])
    return x.flatten(-2) if layout.endswith("H") else x


def _hidden(queries: int, keys: int, options: dict[str, Any]) -> Tensor:
    """True where a query may not see a key."""
    mask, mode = options.get("atten_mask"), options.get("sparse_mode", 0)
    if mask is None:
        return torch.tensor(False)
    _limits.dtype("atten_mask", mask, (torch.bool, torch.uint8))
    _limits.unmodelled(**{f"sparse_mode {mode}": mode > 4})
    if mode == 1:
        return torch.as_tensor(mask != 0)
    # Modes 3 and 4 align the last query with the last key, and the others the first with the first.
    ahead = torch.arange(keys) - torch.arange(queries).unsqueeze(1) - (keys - queries if mode >= 3 else 0)
    if mode in (2, 3):
        return ahead > 0
    outside = (ahead > options.get("next_tockens", _UNLIMITED)) | (-ahead > options.get("pre_tockens", _UNLIMITED))
    return outside if mode == 4 else torch.as_tensor(outside | (mask != 0))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, scale: float, options: dict[str, Any]
) -> _Attention:
    _limits.unmodelled(**{name: options.get(name) for name in _UNMODELLED}, input_layout=layout not in _AXES)
    _limits.dtype("query", query, FLOATS)
    _limits.dtype("key", key, (query.dtype,))
    _limits.dtype("value", value, (query.dtype,))
    width = query.shape[-1] // heads
    q, k = _by_head(query, layout, width), _by_head(key, layout, width)
    v = _by_head(value, layout, value.shape[-1] // k.shape[1])
    _limits.require(q.shape[1] == heads and heads % k.shape[1] == 0, "head_num must be a multiple of the key's heads")
    k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT * scale).masked_fill(_hidden(q.shape[2], k.shape[2], options), torch.finfo(torch.float32).min)
    return _Attention(q, k, v, scores)


def _dropout(shape: torch.Size, keep_prob: float, generator: torch.Generator | None) -> Tensor | float:
    if keep_prob == 1:
        return 1.0
    return (torch.rand(shape, dtype=torch.float32, generator=generator) < keep_prob) / keep_prob


def _forward(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, *rest: Any) -> tuple[Any, ...]:
    options, layout = dict(zip(_FORWARD_ARGUMENTS, rest, strict=False)), layout.upper()
    _limits.unmodelled(seed=options.get("seed"), offset=options.get("offset"))
    call = _attend(query, key, value, heads, layout, options.get("scale", 1.0), options)
    largest = call.scores.amax(-1, keepdim=True)
    exponentials = (call.scores - largest).exp()
    total = exponentials.sum(-1, keepdim=True)
    weights = exponentials / total * _dropout(call.scores.shape, options.get("keep_prob", 1.0), None)
    # The two statistics are repeated eight times along their last axis.
    return _in_layout(weights @ call.v, layout), lambda to: to.copy_(largest), lambda to: to.copy_(total), None


def _keep(target: Tensor) -> None:
    """For a result that torch_npu has already written."""


@models("npu_fusion_attention")
def fusion_attention(*args: Any) -> tuple[Any, ...]:
    return *_forward(*args), None, None, None


@models("npu_fusion_attention_v3")
def fusion_attention_v3(*args: Any) -> tuple[Any, ...]:
    return *_forward(*args), _keep, _keep


@models("npu_fusion_attention_grad", "npu_fusion_attention_grad_v3")
def fusion_attention_grad(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, heads: int, layout: str, **options: Any
) -> tuple[Tensor | None, ...]:
    scale, keep_prob, layout = options.get("scale_value", 1.0), options.get("keep_prob", 1.0), layout.upper()
    call = _attend(query, key, value, heads, layout, scale, options)
    generator = torch.Generator()
    if keep_prob < 1:
        generator.manual_seed(host_seed(int(options.get("seed", 0)), int(options.get("offset", 0))))
    dropout = _dropout(call.scores.shape, keep_prob, generator)
    # From the statistics that were passed, which ring attention takes over more keys than these.
    weights = (call.scores - options["softmax_max"][..., :1]).exp() / options["softmax_sum"][..., :1]
    grad, output = (_by_head(each, layout, call.v.shape[-1]) for each in (dy, options["attention_in"]))
    grad_scores = weights * (grad @ call.v.mT * dropout - (grad * output).sum(-1, keepdim=True)) * scale
    key_heads = key.numel() // call.k[:, 0].numel()
    grad_key, grad_value = (
        each.unflatten(1, (key_heads, -1)).sum(2) for each in (grad_scores.mT @ call.q, (weights * dropout).mT @ grad)
    )
    return *(_in_layout(each, layout) for each in (grad_scores @ call.k, grad_key, grad_value)), None, None
