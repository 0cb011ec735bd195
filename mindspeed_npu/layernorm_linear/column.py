"""The column-parallel linear map: each rank holds some of the weight's rows, and needs all the rows of x."""

import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.backends import linear as kernels
from mindspeed_npu.layernorm_linear.plan import LinearPlan, weight_gradient


class ColumnCall:
    """One call of `x @ weight.T + bias` on rows, forward and backward. It keeps no activation."""

    def __init__(self, plan: LinearPlan, weight: Tensor) -> None:
        self._plan, self._matmuls = plan, plan.start_matmuls()
        # Saved-tensor hooks may give backward another object, which would not carry main_grad.
        self._parameter = weight if plan.into_main_grad else None
        fuses = plan.fuse_collectives and plan.sequence_parallel and not self._matmuls.quantized
        self._fused_group = plan.group if fuses else None

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._fused_group is None:
            return self._matmuls.forward(_start_gather(x, self._plan).wait(), weight, bias)
        y, _ = kernels.all_gather_matmul(x, weight.t(), self._fused_group, False)
        return y if bias is None else y.add_(bias)

    def backward(self, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradient of x if given the weight, and the weight's if given x.

        x is gathered again during the first matmul, and that matmul's result travels during the second.
        """
        if x is None and weight is not None and self._fused_group is not None:
            # There is no second matmul to hide the collective behind.
            return kernels.matmul_reduce_scatter(grad, weight, self._fused_group), None
        whole_x = None if x is None else _start_gather(x, self._plan)
        grad_x = None if weight is None else _start_sum(self._matmuls.dgrad(grad, weight), self._plan)
        grad_weight = None if whole_x is None else weight_gradient(self._matmuls, whole_x.wait(), grad, self._parameter)
        return None if grad_x is None else grad_x.wait(), grad_weight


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
