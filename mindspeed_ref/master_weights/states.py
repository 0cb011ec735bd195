"""A parameter's state, made whole from whatever a checkpoint or a trainer has left in its place."""

import copy
from typing import Any

import torch
from torch import Tensor

from mindspeed_ref.master_weights.checks import STATE_TENSORS, master_dtype
from mindspeed_ref.master_weights.split import split_master

_MOMENTS = STATE_TENSORS[1:]


def like(param: Any, value: Any) -> Tensor:
    """A copy of `value` with the dtype of a master, and the device and any placements of `param`."""
    if hasattr(param, "placements") and hasattr(value, "placements"):
        value = value.redistribute(param.device_mesh, param.placements)
    elif hasattr(param, "placements"):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
    copied: Tensor = value.to(param.device, master_dtype(param), copy=True)
    return copied


def rounded(master: Tensor, param: Tensor) -> Tensor:
    is_split = param.dtype == torch.bfloat16 and not hasattr(master, "placements")
    return split_master(master)[0] if is_split else master.to(param.dtype)


def master_of(param: Tensor, state: dict[str, Any]) -> Tensor:
    """The stored master where it rounds to the parameter, and the parameter elsewhere."""
    widened = like(param, param)
    if param.dtype == widened.dtype or "master" not in state or state["master"].shape != param.shape:
        return widened
    master = like(param, state["master"])
    weight = rounded(master, param).float()
    same = ((weight == widened) & (weight.signbit() == widened.signbit())) | (weight.isnan() & widened.isnan())
    return torch.where(same, master, widened)


def completed(param: Tensor, state: dict[str, Any], amsgrad: bool = False) -> dict[str, Any]:
    master = master_of(param, state)
    zeros = {name: torch.zeros_like(master) for name in _MOMENTS[: 3 if amsgrad else 2]}
    moments = {name: like(param, state[name]) for name in _MOMENTS if name in state}
    step = torch.tensor(float(state.get("step", 0)), dtype=torch.float32, device="cpu")
    return {**state, "step": step, "master": master, **zeros, **moments}


def loaded(saved: dict[Any, Any], unfilled: set[int]) -> dict[Any, Any]:
    """Copies of checked states. A master that has not been stepped gives way to its parameter."""
    counted = {param: state for param, state in saved.items() if isinstance(param, Tensor) and "step" in state}
    # torch.distributed.checkpoint allocates state by one step that changes nothing.
    trained = any(state["step"] > 1 or (state["step"] and _has_moved(p, state)) for p, state in counted.items())
    states = {key: copy.deepcopy(value) for key, value in saved.items() if key not in counted}
    for param, state in counted.items():
        own = {name: copy.deepcopy(value) for name, value in state.items() if name not in ("step", *STATE_TENSORS)}
        moments = {name: state[name] for name in _MOMENTS if name in state}
        if state["step"] or _has_moved(param, moments):
            own = completed(param, {"step": state["step"], **moments}) | own
        if trained and state["step"] and "master" in state and not _was_passed_over(param, state, unfilled):
            own["master"] = like(param, state["master"])
        if own:
            states[param] = own
    return states


def writes_to(tensor: Tensor) -> float:
    """NaN where torch does not count them."""
    local = _local(tensor)
    return torch.nan if local.is_inference() else local._version


def _was_passed_over(param: Tensor, state: dict[str, Any], unfilled: set[int]) -> bool:
    """A partial load may write to the moments of its target, and leaves there the master of the weights before it."""
    master, first, second = (writes_to(state[name]) for name in STATE_TENSORS[:3])
    if not (id(state["master"]) in unfilled or (first > master and second > master)):
        return False
    return not torch.equal(_local(like(param, state["master"]).to(param.dtype)), _local(param))


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "to_local", tensor.detach)()


def _has_moved(param: Tensor, state: dict[str, Any]) -> bool:
    changes = [state[name] for name in _MOMENTS if name in state]
    changes += [state["master"] - state["master"].to(param.dtype)] if "master" in state else []
    return any(bool(_local(change).any()) for change in changes)
