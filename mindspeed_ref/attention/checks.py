"""What `attend`, `rotate` and `swiglu` refuse. Each error starts with the name of the first bad argument."""

import math

import torch
from torch import Tensor

from mindspeed_ref.autocast import dtypes_that_go_with

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_ANY = ()


def check_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    window: tuple[int, int] | None,
    documents: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    dropout: float,
) -> None:
    _require("query", query, [_ANY] * 4, _FLOATS, None)
    (queries, samples, heads, width), dtypes = query.shape, dtypes_that_go_with(query)
    if heads == 0 or width == 0:
        raise ValueError(f"query must have at least one head and one feature, not shape {list(query.shape)}")
    _require("key", key, [_ANY, (samples,), _ANY, (width,)], dtypes, query.device)
    keys, _, groups, _ = key.shape
    if groups == 0 or heads % groups:
        raise ValueError(f"key must have a number of heads that divides {heads}, not {groups}")
    _require("value", value, [(keys,), (samples,), (groups,), _ANY], dtypes, query.device)
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, not {causal!r}")
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if window is not None and not (is_pair and all(type(side) is int and side >= 0 for side in window)):
        raise ValueError(f"window must be two integers of at least 0, not {window!r}")
    if keys < (queries if causal or window is not None else min(queries, 1)):
        raise ValueError(f"key must hold a place for each of the {queries} queries, but has length {keys}")
    if documents is not None:
        _require("documents", documents, [(samples,), (queries,)], _INTEGERS, torch.device("cpu"))
        if keys != queries:
            raise ValueError(f"documents needs as many keys as queries, not {keys} and {queries}")
    if mask is not None:
        _require("mask", mask, [(samples, 1), (heads, 1), (queries,), (keys,)], (torch.bool,), query.device)
    if scale is not None:
        _require_finite("scale", scale)
    _require_finite("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")


def check_rotate(x: Tensor, angles: Tensor, scale: float) -> None:
    _require("x", x, [_ANY] * 4, _FLOATS, None)
    _require("angles", angles, [(len(x),), (x.shape[1], 1), (1,), _ANY], (torch.float32, torch.float64), x.device)
    if 2 * angles.shape[3] > x.shape[3]:
        raise ValueError(f"angles must be one for each pair of at most {x.shape[3]} features, not {angles.shape[3]}")
    if angles.requires_grad:
        raise ValueError("angles must not require a gradient")
    _require_finite("scale", scale)


def check_swiglu(x: Tensor) -> None:
    _require("x", x, [_ANY] * max(getattr(x, "ndim", 1), 1), _FLOATS, None)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even last axis, not {x.shape[-1]}")


def _require_finite(name: str, number: object) -> None:
    if not isinstance(number, int | float):
        raise TypeError(f"{name} must be a number, not {type(number).__name__}")
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}")


def _require(
    name: str, value: object, sizes: list[tuple[int, ...]], dtypes: tuple[torch.dtype, ...], device: torch.device | None
) -> None:
    """`sizes` holds those that each axis may have."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.ndim != len(sizes) or any(may and got not in may for may, got in zip(sizes, value.shape, strict=True)):
        wanted = ", ".join(" or ".join(map(str, may)) or "any" for may in sizes)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(value.shape)}")
    if value.dtype not in dtypes:
        raise ValueError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, not {value.device}")
