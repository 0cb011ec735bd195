"""Steps torch's Adam a piece at a time, so that compressed moments and split masters are never expanded whole."""

from collections import defaultdict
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
from mindspeed_npu.megatron.optimizer.masters import Masters


def started_state(adam: torch.optim.Optimizer, main: Tensor, compressed: bool, among: int) -> dict[str, Any]:
    """Adam's state for `main`, complete and in the form that it keeps between steps."""
    state: dict[str, Any] = adam.state[main]
    compressed = compressed and is_worth_compressing(main.numel(), main.device, among)
    if "step" not in state:
        state["step"] = torch.tensor(0.0, device="cpu")
    for name in MOMENTS:
        if name not in state:
            state[name] = zero_moment(main, compressed, among)
        elif isinstance(state[name], Tensor) and (compressed or not state[name].is_contiguous()):
            state[name] = stored_moment(state[name], main.device, compressed, among)
    return state


def step_in_pieces(adam: torch.optim.Optimizer, compressed: bool, fused: Masters | None) -> None:
    """Masters in `fused` take the one-pass kernel. All others take `adam`'s own step, which gives its own bits."""
    among = elements_of(adam)
    for group in adam.param_groups:
        for main in group["params"]:
            if main.grad is None:
                continue
            state = started_state(adam, main, compressed, among)
            if fused is not None and main in fused:
                fused_update(fused.unaliased(main), main.grad, state, group, among)
                continue
            values, grad = flat(main), flat(main.grad)
            for span, *moments in moment_pieces(state, among):
                piece_state = {"step": state["step"].clone(), **dict(zip(MOMENTS, moments, strict=True))}
                step_alone(adam, group, values[span], grad[span], piece_state)
            state["step"] = state["step"] + 1
            if not main.is_contiguous():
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
