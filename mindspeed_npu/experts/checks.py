"""Argument checks. The compiled and vendor kernels trust their shapes, so nothing reaches them unchecked."""

import torch
from torch import Tensor

from mindspeed_npu.arguments import check_axes, describe
from mindspeed_npu.backends.experts import ACTIVATIONS, GATED

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_ROUTINGS = (torch.int32, torch.int64, torch.bool)


def check_arguments(
    tokens: Tensor, w1: Tensor, w2: Tensor, tokens_per_expert: Tensor, probs: Tensor | None, activation: str
) -> None:
    """Raises an error that starts with the name of the first bad argument. Never waits for a device."""
    _check_mlp(tokens, w1, w2, activation)
    _check_counts(tokens_per_expert, tokens, experts=w1.shape[0])
    if probs is not None:
        check_axes("probs", probs, "T")
        if len(probs) != len(tokens) or probs.dtype not in _FLOATS or probs.device != tokens.device:
            raise ValueError(f"probs must be {len(tokens)} floats on {tokens.device}; got {describe(probs)}")


def check_block(
    tokens: Tensor, w1: Tensor, w2: Tensor, routing: Tensor, probs: Tensor, top_k: int | None, activation: str
) -> int:
    """The same for `moe_block`. Returns the most experts that a token can have."""
    _check_mlp(tokens, w1, w2, activation)
    check_axes("routing", routing, "T", "K or E")
    is_map = routing.dtype == torch.bool
    shape = len(tokens), len(w1) if is_map else routing.shape[1]
    if routing.dtype not in _ROUTINGS or (routing.shape, routing.device) != (shape, tokens.device):
        raise ValueError(
            f"routing must be int32 or int64 [{len(tokens)}, K], or bool [{len(tokens)}, {len(w1)}], "
            f"on {tokens.device}; got {describe(routing)}"
        )
    check_axes("probs", probs, "T", "K or E")
    if probs.dtype not in _FLOATS or (probs.shape, probs.device) != (shape, tokens.device):
        raise ValueError(f"probs must be {list(shape)} floats on {tokens.device}; got {describe(probs)}")
    if not is_map:
        if top_k not in (None, shape[1]):
            raise ValueError(f"top_k must be None or {shape[1]}, the width of routing; got {top_k!r}")
        return shape[1]
    if type(top_k) is not int or not 0 <= top_k <= len(w1):
        raise ValueError(f"top_k must be an integer from 0 to {len(w1)} for a routing map; got {top_k!r}")
    if routing.is_cpu and len(routing) and (most := int(routing.sum(1).max())) > top_k:
        raise ValueError(f"top_k is {top_k}, but routing gives a token {most} experts")
    return top_k


def _check_mlp(tokens: Tensor, w1: Tensor, w2: Tensor, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    check_axes("tokens", tokens, "T", "H")
    if tokens.dtype not in _FLOATS:
        raise ValueError(f"tokens must be bf16, fp16, fp32 or fp64; got {tokens.dtype}")
    _check_weights(tokens, w1, w2, activation)


def _check_weights(tokens: Tensor, w1: Tensor, w2: Tensor, activation: str) -> None:
    def check(name: str, weight: Tensor, *shape: int) -> None:
        if (weight.shape, weight.dtype, weight.device) != (shape, tokens.dtype, tokens.device):
            raise ValueError(f"{name} must be {list(shape)} {tokens.dtype} on {tokens.device}; got {describe(weight)}")

    check_axes("w1", w1, "E", "H", "2F" if activation in GATED else "F")
    experts, hidden, inner = w1.shape[0], tokens.shape[1], w1.shape[2]
    check("w1", w1, experts, hidden, inner)
    if not experts:
        raise ValueError("w1 holds no expert")
    if activation in GATED:
        if inner % 2:
            raise ValueError(f"w1 holds a gate and an up projection for {activation}, but its width {inner} is odd")
        inner //= 2
    check_axes("w2", w2, "E", "F", "H")
    check("w2", w2, experts, inner, hidden)


def _check_counts(counts: Tensor, tokens: Tensor, experts: int) -> None:
    check_axes("tokens_per_expert", counts, "E")
    if len(counts) != experts or counts.dtype != torch.int64 or not (counts.is_cpu or counts.device == tokens.device):
        raise ValueError(
            f"tokens_per_expert must be [{experts}] torch.int64 on the host or with tokens; got {describe(counts)}"
        )
    if counts.is_cpu:
        # Python's integers: an int64 sum could wrap around to the right total.
        values = counts.tolist()
        if min(values) < 0:
            raise ValueError(f"tokens_per_expert holds a negative count, {min(values)}")
        if sum(values) != len(tokens):
            raise ValueError(f"tokens_per_expert adds up to {sum(values)}, but tokens has {len(tokens)} rows")
