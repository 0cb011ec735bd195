"""The vendor's fused AdamW. Split and merge have no vendor operator; the portable ones are written for these chips."""

import numpy as np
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
    if np.float32(max(step.beta1, step.beta2)) == 1:
        return "npu_apply_adam_w would round a beta to 1"
    return ascend_operators.objection("npu_apply_adam_w", exp_avg, exp_avg_sq)


def _scalars(step: AdamWStep) -> tuple[float, ...]:
    """The powers of the betas, lr, weight decay, the betas and eps, with both bias corrections already applied.

    The operator would compute 1 - beta ** step in fp32, which cancels to an error of 1e-5 in early updates. So it is
    given powers of zero, and the corrections are made here, for the fp32 betas that it averages with.
    """
    step = step._replace(beta1=float(np.float32(step.beta1)), beta2=float(np.float32(step.beta2)))
    gain = 1 / (step.root_scale * (1 - step.beta1**step.number))
    return 0.0, 0.0, step.lr * gain, step.weight_decay / gain, step.beta1, step.beta2, step.eps / step.root_scale


@unless(_objection)
def adamw(
    weight: Tensor, low: Tensor, carries: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    master = torch.empty_like(exp_avg)
    portable.merge(weight, low, carries, master)
    torch_npu.npu_apply_adam_w(*_scalars(step), grad.float(), None, False, False, out=(master, exp_avg, exp_avg_sq))
    portable.split(master, weight, low, carries)
