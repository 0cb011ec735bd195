"""Launches the Triton kernels. A device must first show that they agree with the portable ones."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from mindspeed_npu.backends.ascend_operators import A2, A3, A5, chip_of
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.masters import portable, triton_kernels
from mindspeed_npu.backends.masters.portable import AdamWStep
from mindspeed_npu.backends.masters.trial import first_disagreement
from mindspeed_npu.backends.triton_switch import VARIABLE

# The largest power of two whose AdamW fits the on-chip buffer of A2 and A3.
TILE = 2048
WARPS = 8
_MOST_CUDA_PROGRAMS = 2**31 - 1
# So few that the interpreter's programs take several tiles each, as Ascend's do.
_INTERPRETED_PROGRAMS = 3


@cache
def _most_programs(device: torch.device) -> int:
    if device.type == "npu":
        # Programs beyond the cores would run one after another, each with a start-up of its own.
        return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["num_vectorcore"])
    return _MOST_CUDA_PROGRAMS if device.type == "cuda" else _INTERPRETED_PROGRAMS


def _launch(kernel: Any, *arguments: Tensor | float, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    device, count = weight.device, len(weight)
    parts = (weight.view(torch.int16), low, carries, portable.bit_values(device))
    # Triton launches on the current device, wherever its arguments lie.
    with nullcontext() if weight.is_cpu else torch.get_device_module(device).device(device):
        programs = min(triton.cdiv(count, TILE), _most_programs(device))
        kernel[(programs,)](*arguments, *parts, count, TILE=TILE, num_warps=WARPS)


def _split(master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    _launch(triton_kernels.split, master.view(torch.int32), weight=weight, low=low, carries=carries)


def _merge(weight: Tensor, low: Tensor, carries: Tensor, master: Tensor) -> None:
    _launch(triton_kernels.merge, master.view(torch.int32), weight=weight, low=low, carries=carries)


def _adamw(
    weight: Tensor, low: Tensor, carries: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    factors = (step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2, step.root_scale, step.eps, step.decay, step.size)
    grad = grad.view(torch.int16) if grad.dtype == torch.bfloat16 else grad
    _launch(triton_kernels.adamw, grad, exp_avg, exp_avg_sq, *factors, weight=weight, low=low, carries=carries)


@cache
def _device_objection(device: torch.device) -> str | None:
    """Raises if the kernels should work there and do not. No tensor of the caller's has been touched by then."""
    if device.type == "npu" and chip_of(device) not in (A2, A3, A5):
        return "Triton needs an Atlas A2, A3 or 950"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0"
    advice = f"Set {VARIABLE}=0 to run without them"
    try:
        wrong = first_disagreement(_split, _merge, _adamw, device, TILE)
    except Exception as error:
        raise RuntimeError(f"Triton {triton.__version__} cannot run our kernels on {device}. {advice}") from error
    if wrong:
        raise RuntimeError(f"With Triton {triton.__version__} on {device}, our kernels get {wrong} wrong. {advice}")
    return None


def _objection(first: Tensor, *_others: object) -> str | None:
    return _device_objection(first.device)


split, merge, adamw = unless(_objection)(_split), unless(_objection)(_merge), unless(_objection)(_adamw)
