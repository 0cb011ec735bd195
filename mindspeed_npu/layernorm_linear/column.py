"""The column-parallel linear map under autograd: each rank holds some of the weight's rows, and needs all of x.

In backward, x is gathered again during the input's matmul, and the input's gradient travels during the weight's.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_npu.backends import linear as kernels
from mindspeed_npu.layernorm_linear.plan import LinearPlan, autocast, weight_gradient
from mindspeed_npu.layernorm_linear.rows import as_rows, from_rows


def column_linear(x: Tensor, weight: Tensor, bias: Tensor | None, plan: LinearPlan) -> Tensor:
    """Returns `x @ weight.T + bias`. Of a gathered x it saves only this rank's part, and none for a frozen weight."""
    y: Tensor = _ColumnLinear.apply(autocast(x), autocast(weight), None if bias is None else autocast(bias), plan)
    return y


class _InFlight:
    """A collective's result, and its input, which has to live as long."""

    def __init__(self, result: Tensor, work: dist.Work | None = None, source: Tensor | None = None) -> None:
        self._result, self._work, self._source = result, work, source

    def wait(self) -> Tensor:
        if self._work is not None:
            self._work.wait()
        return self._result


def _start_gather(rows: Tensor, plan: LinearPlan) -> _InFlight:
    if plan.group is None or not plan.sequence_parallel:
        return _InFlight(rows)
    part, whole = rows.contiguous(), rows.new_empty(len(rows) * plan.group.size(), rows.shape[1])
    if whole.numel() == 0:
        return _InFlight(whole)
    # The older names of these collectives are deprecated in the versions of torch that have the newer.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return _InFlight(whole, all_gather(whole, part, group=plan.group, async_op=True), part)


def _start_sum(rows: Tensor, plan: LinearPlan) -> _InFlight:
    if plan.group is None or rows.numel() == 0:
        return _InFlight(rows)
    if not plan.sequence_parallel:
        return _InFlight(rows, dist.all_reduce(rows, group=plan.group, async_op=True))
    part = rows.new_empty(len(rows) // plan.group.size(), rows.shape[1])
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return _InFlight(part, reduce_scatter(part, rows, group=plan.group, async_op=True), rows)


class _ColumnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: LinearPlan) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.plan, ctx.shape, ctx.matmuls = plan, x.shape, plan.start_matmuls()
        # Saved-tensor hooks may give back another object, which would not carry main_grad.
        ctx.parameter = weight if plan.into_main_grad else None
        ctx.fused = plan.fuse_collectives and plan.sequence_parallel and not ctx.matmuls.quantized

        leading: tuple[int, ...] = x.shape[:-1]
        if plan.group is not None and plan.sequence_parallel:
            leading = (leading[0] * plan.group.size(), *leading[1:])
            if ctx.fused:
                y, _ = kernels.all_gather_matmul(as_rows(x), weight.t(), plan.group, False)
                return from_rows(y if bias is None else y.add_(bias), leading)
        return from_rows(ctx.matmuls.forward(_start_gather(as_rows(x), plan).wait(), weight, bias), leading)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad = as_rows(grad)
        grad_x = grad_weight = None

        whole_x = _start_gather(as_rows(x), ctx.plan) if needs_weight else None
        if needs_x and ctx.fused and not needs_weight:
            # There is no second matmul to hide the collective behind.
            grad_x = _InFlight(kernels.matmul_reduce_scatter(grad, weight, ctx.plan.group))
        elif needs_x:
            grad_x = _start_sum(ctx.matmuls.dgrad(grad, weight), ctx.plan)
        if whole_x is not None:
            grad_weight = weight_gradient(ctx.matmuls, whole_x.wait(), grad, ctx.parameter)
        grad_bias = grad.sum(0) if needs_bias else None
        return None if grad_x is None else grad_x.wait().reshape(ctx.shape), grad_weight, grad_bias, None
