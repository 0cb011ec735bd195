"""Refuses bad arguments before anything changes."""

import math
from collections.abc import Collection
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from mindspeed_npu.backends.addresses import checked_address
from mindspeed_npu.master_weights.shards import is_distributed, shard_of

SCALARS = ("lr", "eps", "weight_decay")
_REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_COMPLEX = (torch.complex64, torch.complex128)


def require_tensor(name: str, value: object, *dtypes: torch.dtype) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise ValueError(f"{name} must be dense, got {value.layout}")
    if value.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")


def require_settings(group: dict[str, Any], *, signed: bool = True) -> None:
    """As in torch, only the constructor refuses a negative value: a linear schedule may end just below zero."""
    for name in SCALARS:
        if not (_is_finite(group[name]) and (signed or group[name] >= 0)):
            least = "" if signed else ", at least 0"
            raise ValueError(f"{name} must be a finite number{least}, got {group[name]!r}")
    betas = group["betas"]
    is_pair = isinstance(betas, Collection) and len(betas) == 2 and all(map(_is_finite, betas))
    if not (is_pair and all(abs(beta) < 1 and (signed or beta >= 0) for beta in betas)):
        raise ValueError(f"betas must be a pair, each at least 0 and below 1, got {betas!r}")


def _is_finite(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and math.isfinite(value.item())
    return isinstance(value, SupportsFloat) and math.isfinite(value)


def require_group(group: dict[str, Any]) -> None:
    require_settings(group)
    for param in group["params"]:
        # torch takes frozen parameters of any dtype, such as quantized ones.
        if param.requires_grad:
            require_tensor("params", param, *_REAL, *_COMPLEX)


def checked_gradient(param: Tensor, group: dict[str, Any]) -> Tensor | None:
    name = "grad" if getattr(param, "main_grad", None) is None else "main_grad"
    grad: Tensor | None = getattr(param, name)
    if grad is None:
        return None
    require_tensor("params", param, *_REAL, *_COMPLEX)
    require_tensor(name, grad, *(_COMPLEX if param.is_complex() else _REAL))
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"{name} is {tuple(grad.shape)} on {grad.device}, "
            f"but its parameter is {tuple(param.shape)} on {param.device}"
        )
    if getattr(grad, "device_mesh", None) != getattr(param, "device_mesh", None):
        raise ValueError(f"{name} and its parameter must be DTensors on one mesh, or neither be one")
    if is_distributed(param) and any(placement.is_partial() for placement in param.placements):
        raise ValueError("params holds a DTensor of partial sums, which has no shard to update")
    if group["differentiable"] and (param.itemsize < torch.float32.itemsize or is_distributed(param)):
        raise ValueError("differentiable needs plain parameters that are their own masters: fp32 or wider")
    if group["capturable"] and not param.is_cpu and torch.get_device_module(param.device).is_current_stream_capturing():
        raise ValueError("capturable: a step counts on the host, so a graph would replay the same bias correction")
    checked_address(shard_of(param), "a parameter")
    checked_address(shard_of(grad), name)
    return grad


def require_moment(name: str, moment: Any, weight: Tensor) -> None:
    """The kernels trust their operands' lengths, and a parameter's `data` can be replaced between steps."""
    dtype = getattr(moment, "dtype", torch.float32)
    if (moment.shape.numel(), dtype, moment.device) != (weight.numel(), torch.float32, weight.device):
        raise ValueError(
            f"{name} is {moment.shape.numel()} of {dtype} on {moment.device}, but its parameter needs "
            f"{weight.numel()} of torch.float32 on {weight.device}: was one resized or moved after a step?"
        )


def require_saved(name: str, value: object, shape: tuple[int, ...]) -> None:
    """Demands that an entry of a checkpoint is an fp32 tensor of this shape."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is missing, or is not a tensor")
    if value.dtype != torch.float32 or value.shape != shape:
        raise ValueError(f"{name} is {value.dtype} {tuple(value.shape)}, expected torch.float32 {tuple(shape)}")
