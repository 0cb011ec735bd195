"""The row-parallel linear map with its collectives fused: the mirror of the column-parallel one."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.backends import linear as kernels
from mindspeed_npu.layernorm_linear.plan import PlainMatmuls, autocast, weight_gradient
from mindspeed_npu.layernorm_linear.rows import as_rows, from_rows


def row_linear(x: Tensor, weight: Tensor, group: ProcessGroup, into_main_grad: bool) -> Tensor:
    """Returns this rank's part, along axis 0, of the sum of every rank's `x @ weight.T`."""
    if x.dim() < 2 or len(x) % group.size():
        raise ValueError(f"x needs a sequence axis that divides among {group.size()} ranks, not shape {list(x.shape)}")
    y: Tensor = _RowLinear.apply(autocast(x), autocast(weight), group, into_main_grad)  # type: ignore[no-untyped-call]
    return y


@first_order("the fused row-parallel linear")
class _RowLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: ProcessGroup, into_main_grad: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.group, ctx.shape, ctx.parameter = group, x.shape, weight if into_main_grad else None
        y = kernels.matmul_reduce_scatter(as_rows(x), weight.t(), group)
        return from_rows(y, (len(x) // group.size(), *x.shape[1:-1]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        grad_x, whole_grad = kernels.all_gather_matmul(as_rows(grad), weight, ctx.group, x is not None)
        grad_weight = None
        if whole_grad is not None:
            grad_weight = weight_gradient(PlainMatmuls(), as_rows(x), whole_grad, ctx.parameter)
        return grad_x.reshape(ctx.shape), grad_weight, None, None
