"""Argument checks, kept apart from the formulas."""

import math
from collections.abc import Collection
from typing import Any, SupportsFloat

import torch
from torch import Tensor

STATE_VERSION = 1
STATE_TENSORS = ("master", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# Our groups hold these as ints, and those of torch's AdamW as bools.
INT_FLAGS = ("decoupled_weight_decay", "differentiable")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_COMPLEX = (torch.complex64, torch.complex128)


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


def _is_number(value: object) -> bool:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return isinstance(value, SupportsFloat) and not isinstance(value, Tensor) and math.isfinite(value)


def check_settings(group: dict[str, Any], lowest: float = -math.inf) -> None:
    """The constructor's `lowest` is 0. A group or a schedule may go below, as in torch."""
    for name in ("lr", "eps", "weight_decay"):
        if not (_is_number(group[name]) and group[name] >= lowest):
            raise ValueError(f"{name} must be one finite number from {lowest} up, not {group[name]!r}")
    betas = group["betas"]
    two = isinstance(betas, Collection) and len(betas) == 2
    if not (two and all(_is_number(beta) and beta >= lowest and abs(beta) < 1 for beta in betas)):
        raise ValueError(f"betas must be two numbers in [0, 1), not {betas!r}")


def check_group(group: dict[str, Any]) -> None:
    check_settings(group)
    for param in group["params"]:
        if param.requires_grad or gradient_of(param) is not None:
            _check_tensor("params", param, *_FLOATS, *_COMPLEX)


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
            _check_tensor(name, grad, *(_COMPLEX if param.is_complex() else _FLOATS))
            if (grad.shape, grad.device) != (param.shape, param.device):
                raise ValueError(f"{name} must have its parameter's shape {tuple(param.shape)} and device")
            if group["differentiable"] and param.dtype != master_dtype(param):
                raise ValueError("differentiable cannot follow a master through its rounding to 16 bits")


def checked_states(state_dict: dict[str, Any], groups: list[dict[str, Any]]) -> dict[Any, Any]:
    """The saved state by parameter, once the whole of `state_dict` is known to fit. Other keys stay as they are."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError("state_dict must hold 'state' and 'param_groups'")
    if state_dict.get("version", STATE_VERSION) != STATE_VERSION:
        raise ValueError(f"state_dict has version {state_dict['version']}; this release reads {STATE_VERSION}")
    saved_groups = state_dict["param_groups"]
    if [len(group.get("params", ())) for group in saved_groups] != [len(group["params"]) for group in groups]:
        raise ValueError("state_dict has other parameter groups than this optimizer")
    states, has_master = dict(state_dict["state"]), set()
    for group, saved_group in zip(groups, saved_groups, strict=True):
        if not {"lr", "betas", "eps", "weight_decay"} <= saved_group.keys():
            raise ValueError("state_dict lacks a group's lr, betas, eps or weight_decay")
        check_settings(saved_group)
        for param, index in zip(group["params"], saved_group["params"], strict=True):
            # torch.distributed.checkpoint returns plain numbers under the index as a string.
            state = (states.pop(index, None) or {}) | (states.pop(str(index), None) or {})
            # AdamW's own state. A master in it went stale there, or is left over in the target of a partial load.
            if bool in {type(saved_group.get(name)) for name in INT_FLAGS}:
                state.pop("master", None)
            if state.keys() & {"step", *STATE_TENSORS}:
                _check_state(state, param, index)
                has_master |= {"master" in state} if state["step"] else set()
            if state:
                states[param] = state
    if "version" in state_dict and len(has_master) > 1:
        raise ValueError("state_dict lacks the master of some parameters")
    return states


def _check_state(state: dict[str, Any], param: Tensor, index: object) -> None:
    for name in {"exp_avg", "exp_avg_sq"} | (state.keys() & set(STATE_TENSORS)):
        value, dtypes = state.get(name), _COMPLEX if param.is_complex() else _FLOATS
        dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
        if not (dense and state[name].shape == param.shape and state[name].dtype in dtypes):
            raise ValueError(f"state_dict lacks a dense {name} of shape {tuple(param.shape)} at {index}")
    if "master" in state and state["master"].dtype != master_dtype(state["master"]):
        raise ValueError(f"state_dict has a master of only 16 bits at {index}")
    if not (_is_number(state.get("step")) and state["step"] >= 0):
        raise ValueError(f"state_dict lacks a step count at {index}")
