"""The experts' matmuls through torch's library, on any CPU and in any dtype.

A call into the matmul library costs as much as a small expert's arithmetic. So experts with few rows are padded to
one capacity and multiplied as a batch, and only the busier ones get calls of their own.

Padding is fresh zeros for each matmul. Padded rows of a product are never read, and in a weight gradient padding
meets only padding, so it cannot spread a NaN or an infinity.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.backends.experts.groups import Groups

# Costs in multiply-adds, by element size: one call into the library, and moving one element into or out of a batch.
_CALL_COST = {2: 2**21, 4: 2**18, 8: 2**17}
_MOVE_COST = 32


class _Plan(NamedTuple):
    """Row `rows[i]` of an operand is row `slots[i]` of the batch; `alone` lists the experts outside it."""

    capacity: int
    rows: Tensor
    slots: Tensor
    alone: list[tuple[int, slice]]


def matmul(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[2])
    plan = _plan(groups, x, out.shape[1])
    if plan.capacity:
        if _is_batch_already(plan, groups):
            torch.bmm(_pad(x, plan, groups), weight, out=out.view(groups.experts, plan.capacity, -1))
        else:
            batch = x.new_empty(groups.experts, plan.capacity, out.shape[1])
            torch.bmm(_pad(x, plan, groups), weight, out=batch)
            _move_rows(batch.flatten(0, 1), plan.slots, out, plan.rows)
    for expert, rows in plan.alone:
        _multiply(x[rows], weight[expert], out[rows])
    return out


def wgrad(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    out = x.new_empty(groups.experts, x.shape[1], grad.shape[1])
    plan = _plan(groups, x, grad.shape[1])
    if plan.capacity:
        torch.bmm(_pad(x, plan, groups).mT, _pad(grad, plan, groups), out=out)
    else:
        for expert, count in enumerate(groups.counts):
            if not count:
                out[expert].zero_()
    for expert, rows in plan.alone:
        _multiply(x[rows].t(), grad[rows], out[expert])
    return out


def batch_capacity(counts: list[int], row_cost: int, move_cost: int, call_cost: int) -> int:
    """The cheapest capacity. Experts with more rows run alone, so zero means no batch."""
    busy = sorted(filter(None, counts))
    alone_cost = sum(count * row_cost + call_cost for count in busy)
    best, best_cost = 0, alone_cost
    for count in busy:
        alone_cost -= count * row_cost + call_cost
        moves = 0 if count * len(counts) == sum(busy) and count == busy[-1] else move_cost
        if (cost := alone_cost + call_cost + len(counts) * count * (row_cost + moves)) < best_cost:
            best, best_cost = count, cost
    return best


def _plan(groups: Groups, x: Tensor, columns: int) -> _Plan:
    capacity = 0
    if _library_multiplies(x.dtype):
        depth = x.shape[1]
        costs = depth * columns, (depth + columns) * _MOVE_COST, _CALL_COST[x.element_size()]
        capacity = batch_capacity(groups.counts, *costs)
    return _lay_out(groups.counts, capacity)


def _lay_out(counts: list[int], capacity: int) -> _Plan:
    spans = [slice(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]
    alone = [(expert, span) for expert, span in enumerate(spans) if counts[expert] > capacity]
    sizes = torch.tensor(counts, device="cpu")
    places = torch.arange(capacity, device="cpu")
    experts, places = (places < (sizes * (sizes <= capacity))[:, None]).nonzero(as_tuple=True)
    return _Plan(capacity, (sizes.cumsum(0) - sizes)[experts] + places, experts * capacity + places, alone)


def _is_batch_already(plan: _Plan, groups: Groups) -> bool:
    return len(plan.slots) == groups.experts * plan.capacity


def _pad(operand: Tensor, plan: _Plan, groups: Groups) -> Tensor:
    if not _is_batch_already(plan, groups):
        batch = operand.new_zeros(groups.experts * plan.capacity, operand.shape[1])
        _move_rows(operand, plan.rows, batch, plan.slots)
        operand = batch
    return operand.view(groups.experts, plan.capacity, -1)


def _move_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    target.index_copy_(0, target_rows, source.index_select(0, source_rows))


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if _library_multiplies(out.dtype):
        torch.mm(left, right, out=out)
    else:
        out.copy_(torch.mm(left.float(), right.float(), out=torch.empty_like(out, dtype=torch.float32)))


@cache
def _library_multiplies(dtype: torch.dtype) -> bool:
    """Where oneDNN lacks a 16-bit type on this CPU, torch's own loop is several times slower than widening."""
    if dtype.itemsize > 2:
        return True
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
