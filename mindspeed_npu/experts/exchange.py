"""Projections that also carry their rows: the first to the experts, the second back home. Each is the other's dgrad."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.backends import experts as kernels
from mindspeed_npu.experts.linear import Projection


@dataclass(frozen=True)
class Outbound(Projection):
    """Takes this rank's rows for all experts, and returns its experts' products for all ranks."""

    exchange: kernels.Exchange = field(kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = _SendAndMultiply.apply(x, self.weight, self)  # type: ignore[no-untyped-call]
        return output


@dataclass(frozen=True)
class Homebound(Projection):
    """Takes this rank's experts' rows, and returns the products of the rows that this rank sent."""

    exchange: kernels.Exchange = field(kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = _MultiplyAndReturn.apply(x, self.weight, self)  # type: ignore[no-untyped-call]
        return output


@first_order("grouped_mlp")
class _SendAndMultiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, projection: Outbound) -> Tensor:
        product, arrived = kernels.exchange_matmul(x, projection.stacked(weight), projection.exchange)
        ctx.save_for_backward(arrived if ctx.needs_input_grad[1] else None, weight)
        ctx.projection = projection
        return product

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (arrived, weight), projection = ctx.saved_tensors, ctx.projection
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = kernels.matmul_exchange(grad, projection.stacked(weight).mT, projection.exchange)
        return grad_x, None if arrived is None else projection.weight_grad(arrived, grad), None


@first_order("grouped_mlp")
class _MultiplyAndReturn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, projection: Homebound) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.projection = projection
        return kernels.matmul_exchange(x, projection.stacked(weight), projection.exchange)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), projection = ctx.saved_tensors, ctx.projection
        grad_x, arrived = kernels.exchange_matmul(grad, projection.stacked(weight).mT, projection.exchange)
        return grad_x, None if x is None else projection.weight_grad(x, arrived), None
