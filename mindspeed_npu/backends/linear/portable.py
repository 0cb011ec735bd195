"""Operands are 2-D, share one dtype, and may be strided or empty. Every rank passes the same shapes."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.backends import ring


def accumulate_wgrad(x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
    """Adds `grad.T @ x` to `main_grad`, without first rounding it to the operands' dtype."""
    wide = torch.promote_types(x.dtype, main_grad.dtype)
    if wide == main_grad.dtype:
        main_grad.addmm_(grad.to(wide).t(), x.to(wide))
    else:
        main_grad.add_(grad.to(wide).t() @ x.to(wide))


def all_gather_matmul(part: Tensor, matrix: Tensor, group: ProcessGroup, keep: bool) -> tuple[Tensor, Tensor | None]:
    """Returns `whole @ matrix`, where `whole` is every rank's rows in rank order, and `whole` if it is to be kept."""
    product, whole = ring.gather_and_apply(part, lambda rows: rows @ matrix, group)
    return product, whole if keep else None


def matmul_reduce_scatter(whole: Tensor, matrix: Tensor, group: ProcessGroup) -> Tensor:
    """Returns this rank's rows of the sum of every rank's `whole @ matrix`. The rows divide evenly among the ranks."""
    return ring.apply_and_reduce_scatter(whole, lambda rows: rows @ matrix, group)
