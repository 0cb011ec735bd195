"""Steps torch's Adam a piece at a time, so that compressed moments and split masters are never expanded whole."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.master_weights.moments import (
    MOMENTS,
    is_worth_compressing,
    moment_pieces,
    stored_moment,
    zero_moment,
)
from mindspeed_npu.master_weights.pieces import elements_of
from mindspeed_npu.master_weights.split import flat
from mindspeed_npu.master_weights.updates import fused_update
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


def step_in_pieces(adam: torch.optim.Optimizer, compressed: bool, apart: Mapping[Tensor, Apart], fused: bool) -> None:
    """If `fused`, the masters in `apart` take the one-pass kernel. All others take `adam`'s own step, and its bits."""
    among = elements_of(adam)
    for group in adam.param_groups:
        for main in group["params"]:
            if main.grad is None:
                continue
            state, split = started_state(adam, main, compressed, among), apart[main].whole() if main in apart else None
            if split and fused:
                fused_update(split, main.grad, state, group, among)
                continue
            values, grad = split.weight if split else flat(main), flat(main.grad)
            for span, *moments in moment_pieces(state, among):
                piece_state = {"step": state["step"].clone(), **dict(zip(MOMENTS, moments, strict=True))}
                piece = split.part(span).read() if split else values[span]
                step_alone(adam, group, piece, grad[span], piece_state)
                if split:
                    split.part(span).write(piece)
                del piece
            state["step"] = state["step"] + 1
            if not (split or main.is_contiguous()):
                main.copy_(values.view(main.shape))


def step_alone(
    adam: torch.optim.Optimizer, group: dict[str, Any], param: Tensor, grad: Tensor, state: dict[str, Any]
) -> None:
    """`adam`'s own step on one piece, with the settings of `group`."""
    param.grad = grad
    whole = adam.param_groups, adam.state
    adam.param_groups, adam.state = [{**group, "params": [param]}], defaultdict(dict, {param: state})
    try:
        adam.step()
    finally:
        adam.param_groups, adam.state = whole
