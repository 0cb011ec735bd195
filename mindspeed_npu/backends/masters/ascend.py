"""The vendor's fused AdamW. Split and merge have no vendor operator; the portable ones are written for these chips."""

import torch
import torch_npu
from torch import Tensor

from mindspeed_npu.backends import ascend_operators
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.masters import portable
from mindspeed_npu.backends.masters.portable import AdamWStep


def _objection(
    weight: Tensor, low: Tensor, carries: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> str | None:
    return ascend_operators.objection("npu_apply_adam_w", exp_avg, exp_avg_sq)


@unless(_objection)
def adamw(
    weight: Tensor, low: Tensor, carries: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    master = torch.empty_like(exp_avg)
    portable.merge(weight, low, carries, master)
    # The operator takes the previous step's powers, and multiplies each by its beta once more.
    powers = step.beta1 ** (step.number - 1), step.beta2 ** (step.number - 1)
    settings = step.lr, step.weight_decay, step.beta1, step.beta2, step.eps
    torch_npu.npu_apply_adam_w(*powers, *settings, grad.float(), None, False, False, out=(master, exp_avg, exp_avg_sq))
    portable.split(master, weight, low, carries)
