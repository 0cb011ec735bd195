"""Argument checks, kept apart from the formulas."""

import math
from typing import Any

import torch
from torch import Tensor

STATE_VERSION = 1
STATE_TENSORS = ("master", "exp_avg", "exp_avg_sq")


def _check_tensor(name: str, value: object, *dtypes: torch.dtype) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes or value.layout != torch.strided:
        raise ValueError(f"{name} must be dense {dtypes[0]}, not {value.layout} {value.dtype}")


def check_split(master: Tensor) -> None:
    _check_tensor("master", master, torch.float32)


def check_merge(weight: Tensor, residual: Tensor) -> None:
    _check_tensor("weight", weight, torch.bfloat16)
    _check_tensor("residual", residual, torch.int16)
    if residual.shape != (weight.numel() + math.ceil(weight.numel() / 16),):
        raise ValueError(f"residual does not belong to a weight of {weight.numel()} elements")
    if residual.device != weight.device:
        raise ValueError(f"residual is on {residual.device}, but weight is on {weight.device}")


def check_settings(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {group[name]}")
    betas = group["betas"]
    if not (isinstance(betas, tuple | list) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
        raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")


def check_group(group: dict[str, Any]) -> None:
    check_settings(group)
    for param in group["params"]:
        _check_tensor("params", param, torch.bfloat16, torch.float64)
    if len(set(group["params"])) < len(group["params"]):
        raise ValueError("params holds a parameter twice")


def check_member(param: Tensor, params: list[Tensor]) -> None:
    if not any(param is member for member in params):
        raise ValueError("param is not a parameter of this optimizer")


def master_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def gradient_of(param: Tensor) -> Tensor | None:
    main_grad: Tensor | None = getattr(param, "main_grad", None)
    return param.grad if main_grad is None else main_grad


def check_step(groups: list[dict[str, Any]]) -> None:
    for group in groups:
        check_group(group)
        for param in group["params"]:
            if (grad := gradient_of(param)) is None:
                continue
            name = "grad" if grad is param.grad else "main_grad"
            _check_tensor(name, grad, torch.float32, torch.bfloat16, torch.float16, torch.float64)
            if (grad.shape, grad.device) != (param.shape, param.device):
                raise ValueError(f"{name} must have its parameter's shape {tuple(param.shape)} and device")


def checked_states(state_dict: dict[str, Any], groups: list[dict[str, Any]]) -> dict[Tensor, dict[str, Any]]:
    """The saved state of each parameter, once the whole of `state_dict` is known to fit."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError("state_dict must hold 'state' and 'param_groups'")
    if state_dict.get("version", STATE_VERSION) != STATE_VERSION:
        raise ValueError(f"state_dict has version {state_dict['version']}; this release reads {STATE_VERSION}")
    saved_groups = state_dict["param_groups"]
    if [len(group.get("params", ())) for group in saved_groups] != [len(group["params"]) for group in groups]:
        raise ValueError("state_dict has other parameter groups than this optimizer")
    states = {}
    for group, saved_group in zip(groups, saved_groups, strict=True):
        if not {"lr", "betas", "eps", "weight_decay"} <= saved_group.keys():
            raise ValueError("state_dict lacks a group's lr, betas, eps or weight_decay")
        check_settings(saved_group)
        for param, index in zip(group["params"], saved_group["params"], strict=True):
            state = state_dict["state"].get(index, {})
            if not state and not param.requires_grad:
                continue
            for name in STATE_TENSORS:
                value = state.get(name)
                if not isinstance(value, Tensor) or (value.shape, value.dtype) != (param.shape, master_dtype(param)):
                    raise ValueError(f"state_dict lacks an fp32 {name} of shape {tuple(param.shape)} at {index}")
            if not state.get("step", -1) >= 0:
                raise ValueError(f"state_dict lacks a step count at {index}")
            states[param] = state
    return states
