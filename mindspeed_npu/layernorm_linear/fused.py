"""Norm and linear as one autograd function, for `norm_linear` and for the Megatron layer."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.backends import norm as kernels
from mindspeed_npu.layernorm_linear.column import ColumnCall
from mindspeed_npu.layernorm_linear.norm import NormKind
from mindspeed_npu.layernorm_linear.plan import LinearPlan, autocast
from mindspeed_npu.layernorm_linear.rows import as_rows, from_rows


@eager
def norm_then_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    kind: NormKind,
    plan: LinearPlan,
    recompute: bool,
) -> Tensor:
    """Takes checked arguments. Saves x, one or two statistics a row and this rank's normed rows; or else x alone."""
    bias = None if bias is None else autocast(bias)
    y: Tensor = _NormLinear.apply(x, norm_weight, norm_bias, autocast(weight), bias, kind, plan, recompute)  # type: ignore[no-untyped-call]
    return y


@first_order("norm_linear")
class _NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        kind: NormKind,
        plan: LinearPlan,
        recompute: bool,
    ) -> Tensor:
        normed, mean, rstd = kernels.forward(as_rows(x), norm_weight, norm_bias, *kind)
        normed = normed.to(weight.dtype)
        needs_norm, needs_weight = any(ctx.needs_input_grad[:3]), ctx.needs_input_grad[3]
        # Only the weight's gradient reads the normed rows. They never leave this function, so they need no checkpoint.
        ctx.recompute = recompute and needs_weight
        ctx.save_for_backward(
            *_kept(needs_norm or ctx.recompute, x, norm_weight),
            *_kept(needs_norm and not ctx.recompute, mean, rstd),
            *_kept(ctx.recompute, norm_bias),
            *_kept(needs_weight and not ctx.recompute, normed),
            *_kept(needs_norm, weight),
        )
        ctx.kind, ctx.column = kind, ColumnCall(plan, weight)

        leading: tuple[int, ...] = x.shape[:-1]
        if plan.group is not None and plan.sequence_parallel:
            leading = (leading[0] * plan.group.size(), *leading[1:])
        return from_rows(ctx.column.forward(normed, weight, bias), leading)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, norm_weight, mean, rstd, norm_bias, normed, weight = ctx.saved_tensors
        needs_norm_bias, _, needs_bias = ctx.needs_input_grad[2:5]
        grad = as_rows(grad)
        if ctx.recompute:
            normed, mean, rstd = kernels.forward(as_rows(x), norm_weight, norm_bias, *ctx.kind)
            normed = normed.to(grad.dtype)

        grad_normed, grad_weight = ctx.column.backward(grad, normed, weight)
        grad_x = grad_norm_weight = grad_norm_bias = None
        if grad_normed is not None:
            grad_rows, grad_norm_weight, grad_norm_bias = kernels.backward(
                grad_normed.to(x.dtype), as_rows(x), norm_weight, mean, rstd, needs_norm_bias, ctx.kind.zero_centered
            )
            grad_x = grad_rows.reshape(x.shape)
        grad_bias = grad.sum(0) if needs_bias else None
        # Autograd rounds the norm's gradients to their parameters' dtype.
        return grad_x, grad_norm_weight, grad_norm_bias, grad_weight, grad_bias, None, None, None


def _kept(needed: bool, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tensors if needed else (None,) * len(tensors)
