"""The vendor's matmuls that are fused with a collective (MC2) or with an fp32 accumulation."""

from weakref import WeakSet

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from mindspeed_npu.backends.ascend_operators import A2, chip_of, objection
from mindspeed_npu.backends.dispatch import unless

_fused_groups: WeakSet[dist.ProcessGroup] = WeakSet()


def _accumulation_objection(x: Tensor, grad: Tensor, main_grad: Tensor) -> str | None:
    if main_grad.dtype != torch.float32 or not main_grad.is_contiguous():
        return "npu_grouped_matmul_add_ accumulates into contiguous fp32"
    # The operands are made contiguous first, so the limits are those of a row of each.
    return objection("npu_grouped_matmul_add_", grad[:1].flatten(), x[:1].flatten(), groups=1)


@unless(_accumulation_objection)
def accumulate_wgrad(x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
    # torch_npu has no dense form of this operator. The one group's end is filled in on the device, with no transfer.
    end = torch.full((1,), len(x), dtype=torch.int64, device=x.device)
    torch_npu.npu_grouped_matmul_add_(main_grad, grad.contiguous(), x.contiguous(), end)


def _fusion_objection(operator: str, rows: Tensor, matrix: Tensor, group: dist.ProcessGroup) -> str | None:
    # Shapes and dtypes are the same on every rank, so all of them decide alike.
    if matrix.numel() == 0:
        return f"{operator} needs a non-empty matrix"
    others = (other for other in _fused_groups if other is not group and other in dist.distributed_c10d._world.pg_map)
    if chip_of(rows.device) == A2 and any(others):
        return f"{operator} on {A2} needs the one process group that the fused operators already use"
    return objection(operator, rows, matrix, ranks=group.size())


@unless(lambda part, matrix, group, keep: _fusion_objection("npu_all_gather_base_mm", part, matrix, group))
def all_gather_matmul(
    part: Tensor, matrix: Tensor, group: dist.ProcessGroup, keep: bool
) -> tuple[Tensor, Tensor | None]:
    product, whole = torch_npu.npu_all_gather_base_mm(
        part.contiguous(), _dense(matrix), _communicator(group), group.size(), gather_output=keep
    )
    return product, whole if keep else None


@unless(lambda whole, matrix, group: _fusion_objection("npu_mm_reduce_scatter_base", whole, matrix, group))
def matmul_reduce_scatter(whole: Tensor, matrix: Tensor, group: dist.ProcessGroup) -> Tensor:
    part: Tensor = torch_npu.npu_mm_reduce_scatter_base(
        whole.contiguous(), _dense(matrix), _communicator(group), group.size()
    )
    return part


def _dense(matrix: Tensor) -> Tensor:
    """The second operand may be a transposed view, but may have no gaps."""
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()


def _communicator(group: dist.ProcessGroup) -> object:
    _fused_groups.add(group)
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())  # type: ignore[attr-defined]
