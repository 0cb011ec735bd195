"""What `grouped_mlp` and `moe_block` refuse."""

import torch
from torch import Tensor

from mindspeed_ref.autocast import dtypes_that_go_with

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PROJECTIONS = {"swiglu": 2, "geglu": 2, "gelu": 1, "squared_relu": 1}


def check_arguments(
    tokens: Tensor, w1: Tensor, w2: Tensor, tokens_per_expert: Tensor, probs: Tensor | None, activation: str
) -> None:
    """Raises an error that starts with the name of the first bad argument."""
    _check_mlp(tokens, w1, w2, activation)
    rows, experts = len(tokens), len(w1)
    _require("tokens_per_expert", tokens_per_expert, (experts,), (torch.int64,), {tokens.device, torch.device("cpu")})
    if tokens_per_expert.is_cpu:
        counts = [*map(int, tokens_per_expert)]
        if min(counts) < 0 or sum(counts) != rows:
            raise ValueError(f"tokens_per_expert must be counts that add up to the {rows} rows of tokens, not {counts}")
    if probs is not None:
        _require("probs", probs, (rows,), _FLOATS, {tokens.device})


def check_block(
    tokens: Tensor, w1: Tensor, w2: Tensor, routing: Tensor, probs: Tensor, top_k: int | None, activation: str
) -> None:
    """The same for `moe_block`."""
    _check_mlp(tokens, w1, w2, activation)
    _require("routing", routing, (len(tokens), None), (torch.int32, torch.int64, torch.bool), {tokens.device})
    if routing.dtype == torch.bool:
        _require("routing", routing, (len(tokens), len(w1)), (torch.bool,), None)
    _require("probs", probs, tuple(routing.shape), _FLOATS, {tokens.device})
    if routing.dtype != torch.bool:
        if top_k is not None and top_k != routing.shape[1]:
            raise ValueError(f"top_k must be None or the {routing.shape[1]} columns of routing, not {top_k!r}")
    elif type(top_k) is not int or top_k not in range(len(w1) + 1):
        raise ValueError(f"top_k must be from 0 to the {len(w1)} experts of the map, not {top_k!r}")
    elif routing.is_cpu and (routing.sum(1) > top_k).any():
        raise ValueError(f"top_k must be at least the experts that any token has in routing, not {top_k}")


def _check_mlp(tokens: Tensor, w1: Tensor, w2: Tensor, activation: str) -> None:
    if not isinstance(activation, str) or activation not in _PROJECTIONS:
        raise ValueError(f"activation must be one of {list(_PROJECTIONS)}, not {activation!r}")
    _require("tokens", tokens, (None, None), _FLOATS, None)
    hidden, dtypes = tokens.shape[1], dtypes_that_go_with(tokens)
    _require("w1", w1, (None, hidden, None), dtypes, {tokens.device})
    experts, _, projected = w1.shape
    if experts == 0:
        raise ValueError("w1 must hold at least one expert")
    if projected % _PROJECTIONS[activation]:
        raise ValueError(f"w1 must have an even last axis for {activation}, not {projected}")
    _require("w2", w2, (experts, projected // _PROJECTIONS[activation], hidden), dtypes, {tokens.device})


def _require(
    name: str,
    value: object,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...],
    devices: set[torch.device] | None,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, value.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(value.shape)}")
    if value.dtype not in dtypes:
        raise ValueError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if devices is not None and value.device not in devices:
        raise ValueError(f"{name} must be on {' or '.join(sorted(map(str, devices)))}, not {value.device}")
