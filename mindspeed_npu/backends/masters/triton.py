"""Launches the Triton kernels. A device must first show that they agree with the portable ones."""

import torch
import triton
from torch import Tensor

from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.masters import portable, triton_kernels
from mindspeed_npu.backends.masters.portable import AdamWStep
from mindspeed_npu.backends.masters.trial import first_disagreement
from mindspeed_npu.backends.triton_runtime import launch, tried
from mindspeed_npu.backends.triton_runtime.launching import Jitted

# The largest power of two whose AdamW fits the on-chip buffer of A2 and A3.
TILE = 2048
WARPS = 8


def _launch(kernel: Jitted, *arguments: Tensor | float, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    parts = (weight.view(torch.int16), low, carries, portable.bit_values(weight.device))
    launch(kernel, triton.cdiv(len(weight), TILE), *arguments, *parts, len(weight), TILE=TILE, num_warps=WARPS)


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


_device_objection = tried("master", lambda device: first_disagreement(_split, _merge, _adamw, device, TILE))


def _objection(first: Tensor, *_others: object) -> str | None:
    return _device_objection(first.device)


split, merge, adamw = unless(_objection)(_split), unless(_objection)(_merge), unless(_objection)(_adamw)
