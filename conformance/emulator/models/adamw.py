"""The vendor's AdamW."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.limits import FLOATS, Limits

_limits = Limits("npu_apply_adam_w")


@models("npu_apply_adam_w")
def apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    *,
    out: Sequence[Tensor],
) -> None:
    """The powers are those of the previous step. The scalars reach the kernel rounded to the parameter's dtype."""
    param, m, v = out
    _limits.axes("the parameter", param, 1, 8)
    _limits.dtype("the parameter", param, FLOATS)
    for name, tensor in (("m", m), ("v", v), ("grad", grad)):
        _limits.shape(name, tensor, param.shape)
        _limits.dtype(name, tensor, (param.dtype,))
    _limits.unmodelled(amsgrad=amsgrad)

    scalars = [beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon]
    power1, power2, rate, decay, b1, b2, eps = torch.tensor(scalars, dtype=param.dtype).float()
    g = -grad.float() if maximize else grad.float()
    new_m = b1 * m.float() + (1 - b1) * g
    new_v = b2 * v.float() + (1 - b2) * g * g
    denominator = (new_v / (1 - power2 * b2)).sqrt() + eps
    param.copy_(param.float() * (1 - rate * decay) - rate / (1 - power1 * b1) * new_m / denominator)
    m.copy_(new_m)
    v.copy_(new_v)
