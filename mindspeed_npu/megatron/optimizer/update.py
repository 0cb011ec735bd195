"""Steps torch's Adam a piece at a time, so that compressed moments and split masters are never expanded whole."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.backends.masters.joining import parted
from mindspeed_npu.master_weights.batches import Batch, Member, batches
from mindspeed_npu.master_weights.moments import (
    MOMENTS,
    is_worth_compressing,
    stored_moment,
    zero_moment,
)
from mindspeed_npu.master_weights.pieces import elements_of
from mindspeed_npu.master_weights.split import SplitMaster, flat
from mindspeed_npu.master_weights.updates import split_member, update
from mindspeed_npu.megatron.optimizer.region import Apart


def started_state(adam: torch.optim.Optimizer, main: Tensor, compressed: bool, among: int) -> dict[str, Any]:
    """Adam's state for `main`, complete and in the form that it keeps between steps."""
    state: dict[str, Any] = adam.state[main]
    compressed = compressed and is_worth_compressing(main.numel(), main.device, among)
    # A trainer that brings a parked state back may put the count on the device too.
    state["step"] = state["step"].cpu() if "step" in state else torch.tensor(0.0, device="cpu")
    for name in MOMENTS:
        if name not in state:
            state[name] = zero_moment(main, compressed, among)
        elif isinstance(state[name], Tensor) and (compressed or not state[name].is_contiguous()):
            state[name] = stored_moment(state[name], main.device, compressed, among)
    return state


def is_plain_adam(inner: torch.optim.Optimizer) -> bool:
    variants = ("amsgrad", "maximize", "capturable", "fused")
    return isinstance(inner, torch.optim.Adam) and not any(g[name] for g in inner.param_groups for name in variants)


def is_unobserved(inner: torch.optim.Optimizer) -> bool:
    """Whether nothing could tell a step in pieces from a whole one."""
    is_replaced = type(inner) not in (torch.optim.Adam, torch.optim.AdamW) or "step" in vars(inner)
    return not (is_replaced or inner._optimizer_step_pre_hooks or inner._optimizer_step_post_hooks)


def step_in_pieces(
    adam: torch.optim.Optimizer, compressed: bool, apart: Mapping[Tensor, Apart], fused: bool, clip: float = 1.0
) -> None:
    """If `fused`, the masters in `apart` take the one-pass kernel. All others take `adam`'s own step, and its bits.

    Gradients are first multiplied by `clip`, in place.
    """
    among = elements_of(adam)
    for group in adam.param_groups:
        by_kernel: list[Member] = []
        by_adam: list[Member] = []
        copies = []
        for main in group["params"]:
            if main.grad is None:
                continue
            state = started_state(adam, main, compressed, among)
            if main in apart:
                member = split_member(apart[main].whole(), main.grad, state)
            else:
                member = Member(values := flat(main), values, flat(main.grad), [state[n] for n in MOMENTS], state)
                copies += [] if main.is_contiguous() else [(main, values)]
            (by_kernel if fused and main in apart else by_adam).append(member)
        update(by_kernel, group, among, clip)
        if by_adam and clip != 1:
            torch._foreach_mul_([member.grad for member in by_adam], clip)
        for batch in batches(by_adam, among):
            _step_batch(adam, group, batch)
        for member in by_adam:
            member.state["step"] = member.state["step"] + 1
        for main, values in copies:
            main.copy_(values.view(main.shape))


def _step_batch(adam: torch.optim.Optimizer, group: dict[str, Any], batch: Batch) -> None:
    weights = [member.weight for member in batch.members]
    is_split = isinstance(batch.members[0].master, SplitMaster)
    with batch.moments() as moments, batch.master() if is_split else nullcontext() as merged:
        states = {}
        masters = weights if merged is None else parted(merged, weights)
        for member, master, *own in zip(batch.members, masters, *moments, strict=True):
            master.grad = member.grad
            states[master] = {"step": member.state["step"].clone(), **dict(zip(MOMENTS, own, strict=True))}
        _step_on(adam, group, states)


def step_alone(
    adam: torch.optim.Optimizer, group: dict[str, Any], param: Tensor, grad: Tensor, state: dict[str, Any]
) -> None:
    param.grad = grad
    _step_on(adam, group, {param: state})


def _step_on(adam: torch.optim.Optimizer, group: dict[str, Any], states: dict[Tensor, dict[str, Any]]) -> None:
    """`adam`'s own step on other tensors than its own, with the settings of `group`."""
    whole = adam.param_groups, adam.state
    adam.param_groups, adam.state = [{**group, "params": list(states)}], defaultdict(dict, states)
    try:
        adam.step()
    finally:
        adam.param_groups, adam.state = whole
