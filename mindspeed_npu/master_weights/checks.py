"""Refuses bad arguments before anything changes."""

import math
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.backends.addresses import checked_address

STATE_VERSION = 1
_NON_NEGATIVE_SETTINGS = ("lr", "eps", "weight_decay")
_GRADIENT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def require_tensor(name: str, value: object, *dtypes: torch.dtype) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise ValueError(f"{name} must be dense, got {value.layout}")
    if value.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")


def require_settings(group: dict[str, Any]) -> None:
    for name in _NON_NEGATIVE_SETTINGS:
        if not (math.isfinite(group[name]) and group[name] >= 0):
            raise ValueError(f"{name} must be a finite number, at least 0, got {group[name]}")
    betas = group["betas"]
    if not isinstance(betas, tuple | list) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be a pair, each at least 0 and below 1, got {betas}")


def require_group(group: dict[str, Any]) -> None:
    require_settings(group)
    for param in group["params"]:
        require_tensor("params", param, torch.bfloat16)
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("params lists the same parameter more than once")


def checked_gradient(param: Tensor) -> Tensor | None:
    name = "grad" if getattr(param, "main_grad", None) is None else "main_grad"
    grad: Tensor | None = getattr(param, name)
    if grad is not None:
        require_tensor(name, grad, *_GRADIENT_DTYPES)
        if grad.shape != param.shape or grad.device != param.device:
            raise ValueError(
                f"{name} is {tuple(grad.shape)} on {grad.device}, "
                f"but its parameter is {tuple(param.shape)} on {param.device}"
            )
        checked_address(param, "a parameter")
        checked_address(grad, name)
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


def checked_states(state_dict: dict[str, Any], groups: list[dict[str, Any]]) -> dict[Tensor, dict[str, Any]]:
    """Pairs parameters with their saved states, or raises if any part of `state_dict` does not fit."""
    if (version := state_dict.get("version", STATE_VERSION)) != STATE_VERSION:
        raise ValueError(f"state_dict has version {version}, and only version {STATE_VERSION} can be read")
    if "state" not in state_dict or "param_groups" not in state_dict:
        raise ValueError("state_dict needs both 'state' and 'param_groups'")
    sizes = [len(group["params"]) for group in groups]
    if (saved_sizes := [len(group.get("params", ())) for group in state_dict["param_groups"]]) != sizes:
        raise ValueError(f"state_dict has groups of {saved_sizes} parameters, and this optimizer has {sizes}")

    states = {}
    for group, saved_group in zip(groups, state_dict["param_groups"], strict=True):
        if missing := [name for name in (*_NON_NEGATIVE_SETTINGS, "betas") if name not in saved_group]:
            raise ValueError(f"state_dict has a group without {missing[0]}")
        require_settings(saved_group)
        for param, index in zip(group["params"], saved_group["params"], strict=True):
            saved = state_dict["state"].get(index, {})
            if saved or param.requires_grad:
                for name in ("master", "exp_avg", "exp_avg_sq"):
                    require_saved(f"state_dict's {name} of parameter {index}", saved.get(name), param.shape)
                if not saved.get("step", -1) >= 0:
                    raise ValueError(f"state_dict has no step count for parameter {index}")
                states[param] = saved
    return states
