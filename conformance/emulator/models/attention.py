"""Fused attention, which torch_npu also uses for `scaled_dot_product_attention`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.dispatch.operators import host_seed
from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.attention_scores import biased, check_mask, hidden_keys
from conformance.emulator.models.dropout import bits_of
from conformance.emulator.models.limits import FLOATS, Limits

_limits = Limits("npu_fusion_attention")
# The order of batch, heads, sequence and head width in each layout, once H is split into heads and width, and TND has
# a batch axis in front.
_AXES = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3), "TND": (0, 2, 1, 3)}
_FORWARD_ARGUMENTS = (
    *("pse", "padding_mask", "atten_mask", "scale", "keep_prob", "pre_tockens", "next_tockens", "inner_precise"),
    *("prefix", "actual_seq_qlen", "actual_seq_kvlen", "sparse_mode", "gen_mask_parallel", "sync", "softmax_layout"),
    *("sink", "dropout_mask", "seed", "offset"),
)
_UNMODELLED = ("padding_mask", "prefix", "sink", "query_rope", "key_rope")
# The second version spells these right.
_RENAMED = {"pre_tokens": "pre_tockens", "next_tokens": "next_tockens"}


@dataclass
class _Call:
    """In fp32 and as [batch, heads, sequence, width], with keys and values repeated for their groups."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_heads: int
    dtype: torch.dtype
    layout: str
    # The queries and the keys of each sequence. Only TND has several.
    spans: list[tuple[slice, slice]]
    options: dict[str, Any]

    def scores(self, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
        for rows, columns in self.spans:
            scores = biased(self.q[:, :, rows] @ self.k[:, :, columns].mT, scale, self.dtype, self.options)
            hidden = hidden_keys(scores.shape, self.options)
            _limits.require(self.layout != "TND" or not hidden.all(-1).any(), "in TND every query must see a key")
            yield rows, columns, scores.masked_fill(hidden, torch.finfo(torch.float32).min)

    def stored(self, statistic: Tensor) -> Tensor:
        """[batch, heads, sequence, 1] as returned. In TND each sequence's rows lie head by head, whatever the shape."""
        if self.layout != "TND":
            return statistic
        if self.options.get("softmax_layout") == "TND":
            return statistic[0].transpose(0, 1)
        return torch.cat([statistic[:, :, rows].flatten() for rows, _ in self.spans]).view(-1, self.q.shape[1], 1)

    def loaded(self, name: str) -> Tensor:
        """The reverse of `stored`. Each value comes repeated eight times."""
        statistic, (batch, heads, queries, _) = self.options[name], self.q.shape
        _limits.dtype(name, statistic, (torch.float32,))
        _limits.shape(name, statistic, (queries, heads, 8) if self.layout == "TND" else (batch, heads, queries, 8))
        if self.layout != "TND":
            return torch.as_tensor(statistic[..., :1])
        if self.options.get("softmax_layout") == "TND":
            return torch.as_tensor(statistic[..., :1].transpose(0, 1)[None])
        return torch.cat([statistic[rows, :, 0].reshape(1, heads, -1, 1) for rows, _ in self.spans], dim=2)


def _by_head(x: Tensor, layout: str, width: int) -> Tensor:
    _limits.axes("each operand", x, len(layout), len(layout))
    x = x.unflatten(-1, (-1, width)) if layout.endswith("H") else x[None] if layout == "TND" else x
    return x.permute(_AXES[layout]).float()


def _in_layout(x: Tensor, layout: str) -> Tensor:
    x = x.permute([_AXES[layout].index(axis) for axis in range(4)])
    return x.flatten(-2) if layout.endswith("H") else x[0] if layout == "TND" else x


def _runs(name: str, ends: Tensor | Sequence[int] | None, tokens: int) -> list[slice]:
    ends = ends.tolist() if isinstance(ends, Tensor) else ends
    runs = [slice(*pair) for pair in pairwise([0, *(ends or ())])]
    _limits.require(1 <= len(runs) <= 1024, f"{name} must hold 1 to 1024 lengths")
    rises = all(run.start <= run.stop for run in runs) and runs[-1].stop == tokens
    _limits.require(rises, f"{name} must be cumulative lengths that end at the {tokens} tokens")
    return runs


def _read(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, options: dict[str, Any]) -> _Call:
    options = {_RENAMED.get(name, name): option for name, option in options.items()}
    _limits.unmodelled(**{name: options.get(name) for name in _UNMODELLED}, input_layout=layout not in _AXES)
    _limits.dtype("query", query, FLOATS)
    _limits.dtype("key", key, (query.dtype,))
    _limits.dtype("value", value, (query.dtype,))
    width = query.shape[-1] // heads
    q, k = _by_head(query, layout, width), _by_head(key, layout, width)
    v = _by_head(value, layout, value.shape[-1] // k.shape[1])
    _limits.require(q.shape[1] == heads and heads % k.shape[1] == 0, "head_num must be a multiple of the key's heads")
    _limits.require(v.shape[3] <= k.shape[3] == q.shape[3] <= 768, "head widths must be Dv <= Dk = Dq <= 768")
    check_mask(q, k, layout, options)
    spans = [(slice(None), slice(None))]
    if layout == "TND":
        _limits.unmodelled(**{"pse in TND": options.get("pse")})
        rows = _runs("actual_seq_qlen", options.get("actual_seq_qlen"), len(query))
        columns = _runs("actual_seq_kvlen", options.get("actual_seq_kvlen"), len(key))
        _limits.require(len(rows) == len(columns), "queries and keys must have as many sequences")
        spans = [(own, seen) for own, seen in zip(rows, columns, strict=True) if own.stop > own.start]
    else:
        _limits.unmodelled(**{f"{name} outside TND": options.get(name) for name in _FORWARD_ARGUMENTS[9:11]})
    repeated_k, repeated_v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    return _Call(q, repeated_k, repeated_v, k.shape[1], query.dtype, layout, spans, options)


def _dropout(shape: torch.Size, keep_prob: float, generator: torch.Generator | None) -> Tensor | float:
    if keep_prob == 1:
        return 1.0
    return (torch.rand(shape, dtype=torch.float32, generator=generator) < keep_prob) / keep_prob


def _forward(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, *rest: Any, **named: Any
) -> tuple[Any, ...]:
    options, layout = dict(zip(_FORWARD_ARGUMENTS, rest, strict=False), **named), layout.upper()
    keep_prob, given = options.get("keep_prob", 1.0), options.get("dropout_mask")
    if given is None:
        _limits.unmodelled(seed=options.get("seed"), offset=options.get("offset"))
    call, parts, drawn = _read(query, key, value, heads, layout, options), [], 0
    for _, columns, scores in call.scores(options.get("scale", 1.0)):
        if given is None or keep_prob == 1:
            dropout = _dropout(scores.shape, keep_prob, None)
        else:
            start, drawn = drawn, drawn + scores.numel()
            _limits.require(given.numel() * 8 >= drawn, "dropout_mask must hold a bit for each score")
            dropout = bits_of(given, drawn)[start:].view(scores.shape) / keep_prob
        largest = scores.amax(-1, keepdim=True)
        exponentials = (scores - largest).exp()
        total = exponentials.sum(-1, keepdim=True)
        weights = exponentials / total * dropout
        parts.append((weights @ call.v[:, :, columns], largest, total))
    output, largest, total = (torch.cat(each, dim=2) for each in zip(*parts, strict=True))
    largest, total = call.stored(largest), call.stored(total)
    # The two statistics are repeated eight times along their last axis.
    return _in_layout(output, layout), lambda to: to.copy_(largest), lambda to: to.copy_(total), None


def _keep(target: Tensor) -> None:
    """For a result that torch_npu has already written."""


@models("npu_fusion_attention", "npu_fusion_attention_v2")
def fusion_attention(*args: Any, **options: Any) -> tuple[Any, ...]:
    return *_forward(*args, **options), None, None, None


@models("npu_fusion_attention_v3")
def fusion_attention_v3(*args: Any) -> tuple[Any, ...]:
    return *_forward(*args), _keep, _keep


@models("npu_fusion_attention_grad", "npu_fusion_attention_grad_v3")
def fusion_attention_grad(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, heads: int, layout: str, **options: Any
) -> tuple[Tensor | None, ...]:
    scale, keep_prob, layout = options.get("scale_value", 1.0), options.get("keep_prob", 1.0), layout.upper()
    call = _read(query, key, value, heads, layout, options)
    generator = torch.Generator()
    if keep_prob < 1:
        generator.manual_seed(host_seed(int(options.get("seed", 0)), int(options.get("offset", 0))))
    # From the statistics and the output that were passed, which ring attention takes over more keys than these.
    largest, total = call.loaded("softmax_max"), call.loaded("softmax_sum")
    grad, output = (_by_head(each, layout, call.v.shape[-1]) for each in (dy, options["attention_in"]))
    shift = (grad * output).sum(-1, keepdim=True)
    dq, dk, dv = (torch.zeros_like(each) for each in (call.q, call.k, call.v))
    for rows, columns, scores in call.scores(scale):
        dropout = _dropout(scores.shape, keep_prob, generator)
        weights = (scores - largest[:, :, rows]).exp() / total[:, :, rows]
        grad_scores = weights * (grad[:, :, rows] @ call.v[:, :, columns].mT * dropout - shift[:, :, rows]) * scale
        dq[:, :, rows] = grad_scores @ call.k[:, :, columns]
        dk[:, :, columns] = grad_scores.mT @ call.q[:, :, rows]
        dv[:, :, columns] = (weights * dropout).mT @ grad[:, :, rows]
    dk, dv = (each.unflatten(1, (call.key_heads, -1)).sum(2) for each in (dk, dv))
    return *(_in_layout(each, layout) for each in (dq, dk, dv)), None, None


@models("npu_fusion_attention_grad_v2")
def fusion_attention_grad_v2(*args: Any, **options: Any) -> tuple[Tensor | None, ...]:
    return *fusion_attention_grad(*args, **options), None, None
