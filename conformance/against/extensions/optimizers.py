"""Fused Adam steps, in place. Each computes in float32 and rounds once."""

import torch
from torch import Tensor


def _moments(grad: Tensor, m: Tensor, v: Tensor, beta1: float, beta2: float) -> tuple[Tensor, Tensor]:
    """Updates both, and returns them unrounded."""
    first, second = beta1 * m.float() + (1 - beta1) * grad, beta2 * v.float() + (1 - beta2) * grad * grad
    m.data.copy_(first)
    v.data.copy_(second)
    return first, second


@torch.no_grad()
def npu_apply_fused_adamw_v2(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor,
    state_step: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
) -> None:
    """`state_step` counts from 1."""
    step = state_step.item()
    first, second = _moments(-grad.float() if maximize else grad.float(), exp_avg, exp_avg_sq, beta1, beta2)
    if amsgrad:
        second = second.maximum(max_exp_avg_sq.float())
        max_exp_avg_sq.data.copy_(second)
    update = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps)
    param.data.copy_(param.float() * (1 - lr * weight_decay) - lr * update)


@torch.no_grad()
def npu_apply_fused_ema_adamw(
    grad: Tensor,
    var: Tensor,
    m: Tensor,
    v: Tensor,
    s: Tensor,
    step: Tensor,
    lr: float = 1e-3,
    ema_decay: float = 0.9999,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    mode: int = 1,
    bias_correction: bool = True,
    weight_decay: float = 0.0,
) -> tuple[Tensor, ...]:
    """Mode 1 is AdamW, and mode 0 adds the decay to the gradient. `s` is the moving average of `var`."""
    decay = weight_decay * var.float()
    first, second = _moments(grad.float() if mode else grad.float() + decay, m, v, beta1, beta2)
    if bias_correction:
        first, second = first / (1 - beta1 ** step.item()), second / (1 - beta2 ** step.item())
    wide = var.float() - lr * (first / (second.sqrt() + eps) + (decay if mode else 0))
    var.data.copy_(wide)
    s.data.copy_(ema_decay * s.float() + (1 - ema_decay) * wide)
    return var, m, v, s
