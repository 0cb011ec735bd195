"""The norm alone, under autograd. It saves its input in the input's own dtype, and one or two statistics a row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.backends import norm as kernels
from mindspeed_npu.layernorm_linear.rows import as_rows, from_rows


class NormKind(NamedTuple):
    """LayerNorm subtracts the mean, and RMSNorm does not. A zero-centred weight scales by one plus itself."""

    subtract_mean: bool
    eps: float
    zero_centered: bool


@eager
def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, kind: NormKind) -> Tensor:
    """Normalizes the last axis. The result is new and contiguous."""
    normed: Tensor = _Normalize.apply(x, weight, bias, kind)  # type: ignore[no-untyped-call]
    return normed


@first_order("the fused norm")
class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kind: NormKind) -> Tensor:
        normed, mean, rstd = kernels.forward(as_rows(x), weight, bias, *kind)
        ctx.save_for_backward(x, weight, mean, rstd)
        ctx.zero_centered = kind.zero_centered
        ctx.has_bias = bias is not None
        return from_rows(normed, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight, mean, rstd = ctx.saved_tensors
        grad_rows, grad_weight, grad_bias = kernels.backward(
            as_rows(grad), as_rows(x), weight, mean, rstd, ctx.has_bias, ctx.zero_centered
        )
        # Autograd rounds the parameters' gradients to their dtype.
        return grad_rows.reshape(x.shape), grad_weight, grad_bias, None
