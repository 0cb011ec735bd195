"""The experts' matmuls through torch's library, on any CPU and in any dtype.

A call into the matmul library costs as much as a small expert's arithmetic. So experts with few rows are padded to
one capacity and multiplied as a batch, and only the busier ones get calls of their own.

Padding repeats the first row. Padded rows of a product are never read, and for a weight gradient it is zeroed in both
operands, so it cannot spread a NaN or an infinity.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.experts.groups import Groups

# Costs in multiply-adds, by element size: one call into the library, and moving one element into or out of a batch.
_CALL_COST = {2: 2**22, 4: 2**18, 8: 2**17}
_MOVE_COST = 32


class _Plan(NamedTuple):
    """A batch has `capacity` slots for each expert; `alone` lists the experts whose rows are outside it."""

    capacity: int
    row_of_slot: Tensor
    slot_of_row: Tensor
    padding: Tensor
    alone: list[tuple[int, slice]]


def matmul(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[2])
    plan = _plan(groups, x, out.shape[1])
    if plan.capacity:
        batch = out.new_empty(len(plan.row_of_slot), out.shape[1]) if len(plan.padding) else out
        torch.bmm(_padded(x, plan), weight, out=batch.view(groups.experts, plan.capacity, -1))
        if len(plan.padding):
            torch.index_select(batch, 0, plan.slot_of_row, out=out)
    for expert, rows in plan.alone:
        _multiply(x[rows], weight[expert], out[rows])
    return out


def wgrad(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    out = x.new_empty(groups.experts, x.shape[1], grad.shape[1])
    plan = _plan(groups, x, grad.shape[1])
    if plan.capacity:
        torch.bmm(_padded(x, plan, zeroed=True).mT, _padded(grad, plan, zeroed=True), out=out)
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
    sizes, places = np.array(counts), np.arange(capacity)
    starts, fits = sizes.cumsum() - sizes, sizes <= capacity
    filled = (places < (sizes * fits)[:, None]).ravel()
    row_of_slot, slot_of_row = (starts[:, None] + places).ravel() * filled, np.zeros(sizes.sum(), np.int64)
    slot_of_row[row_of_slot[filled]] = np.flatnonzero(filled)
    outside = zip(np.flatnonzero(~fits).tolist(), starts[~fits].tolist(), strict=True)
    alone = [(expert, slice(start, start + counts[expert])) for expert, start in outside]
    row_indices, slot_indices, padding = map(torch.from_numpy, (row_of_slot, slot_of_row, np.flatnonzero(~filled)))
    return _Plan(capacity, row_indices, slot_indices, padding, alone)


def _padded(operand: Tensor, plan: _Plan, zeroed: bool = False) -> Tensor:
    """[E, capacity, columns]. Selecting copies whole rows, and is many times as fast as `index_copy_`."""
    if len(plan.padding):
        operand = operand.index_select(0, plan.row_of_slot)
        if zeroed:
            operand.index_fill_(0, plan.padding, 0)
    return operand.view(-1, plan.capacity, operand.shape[1])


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
