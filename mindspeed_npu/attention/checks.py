"""Argument checks. Each error starts with the name of the first bad argument, and none waits for a device."""

import math

import torch
from torch import Tensor

from mindspeed_npu.arguments import check_axes, describe

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    _check_floats("query", query, "S", "B", "N", "D")
    _, samples, heads, width = query.shape
    if not (heads and width):
        raise ValueError(f"query must have heads and features; got {describe(query)}")
    _check_floats("key", key, "K", "B", "G", "D")
    keys, groups = len(key), key.shape[2]
    _check_like("key", key, query, keys, samples, groups, width)
    if not groups or heads % groups:
        raise ValueError(f"key has {groups} heads, which do not divide the {heads} of query")
    _check_floats("value", value, "K", "B", "G", "V")
    _check_like("value", value, query, keys, samples, groups, value.shape[3])


def check_sight(
    query: Tensor,
    key: Tensor,
    causal: bool,
    window: tuple[int, int] | None,
    documents: Tensor | None,
    mask: Tensor | None,
) -> None:
    (queries, samples, heads, _), keys = query.shape, len(key)
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False; got {causal!r}")
    if window is not None and not (
        isinstance(window, tuple | list) and list(map(type, window)) == [int, int] and min(window) >= 0
    ):
        raise ValueError(f"window must be how many keys are seen before and after a query's own; got {window!r}")
    if queries > keys and (causal or window or not keys):
        raise ValueError(f"key has length {keys}, which leaves some of the {queries} queries no place")
    if documents is not None:
        check_axes("documents", documents, "B", "S")
        if documents.shape != (samples, queries) or not holds_integers(documents) or not documents.is_cpu:
            raise ValueError(f"documents must be {[samples, queries]} integers on the host; got {describe(documents)}")
        if queries != keys:
            raise ValueError(f"documents needs as many keys as queries; got {keys} and {queries}")
    if mask is not None:
        check_axes("mask", mask, "B or 1", "N or 1", "S", "K")
        fits = mask.shape[0] in (1, samples) and mask.shape[1] in (1, heads) and mask.shape[2:] == (queries, keys)
        if not fits or mask.dtype != torch.bool or mask.device != query.device:
            wanted = f"[{samples} or 1, {heads} or 1, {queries}, {keys}] torch.bool on {query.device}"
            raise ValueError(f"mask must be {wanted}; got {describe(mask)}")


def check_terms(scale: float | None, dropout: float) -> None:
    if scale is not None:
        _check_number("scale", scale)
    _check_number("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1; got {dropout}")


def check_rotation(x: Tensor, angles: Tensor, scale: float) -> None:
    _check_floats("x", x, "S", "B", "N", "D")
    check_axes("angles", angles, "S", "B or 1", "1", "P")
    length, samples, _, width = x.shape
    fits = angles.shape[:3] in ((length, samples, 1), (length, 1, 1)) and 2 * angles.shape[3] <= width
    if not fits or angles.dtype not in (torch.float32, torch.float64) or angles.device != x.device:
        wanted = f"[{length}, {samples} or 1, 1, at most {width // 2}] fp32 or fp64 on {x.device}"
        raise ValueError(f"angles must be {wanted}; got {describe(angles)}")
    if angles.requires_grad:
        raise ValueError("angles requires a gradient, and would get none")
    _check_number("scale", scale)


def check_gated(x: Tensor) -> None:
    _check_floats("x", x, *["..."] * (getattr(x, "ndim", 0) - 1), "2F")
    if x.shape[-1] % 2:
        raise ValueError(f"x holds a gate and an up projection, but its width {x.shape[-1]} is odd")


def holds_integers(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _check_number(name: str, number: object) -> None:
    if not isinstance(number, int | float):
        raise TypeError(f"{name} must be a number; got {type(number).__name__}")
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite; got {number}")


def _check_like(name: str, tensor: Tensor, query: Tensor, *shape: int) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, query.dtype, query.device):
        raise ValueError(f"{name} must be {list(shape)} {query.dtype} on {query.device}; got {describe(tensor)}")


def _check_floats(name: str, tensor: Tensor, *axes: str) -> None:
    check_axes(name, tensor, *axes)
    if tensor.dtype not in _FLOATS:
        raise ValueError(f"{name} must be bf16, fp16, fp32 or fp64; got {tensor.dtype}")
