"""How a tensor-parallel linear map is computed: over which ranks, by which matmuls, and into which buffer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.backends import linear as kernels
from mindspeed_npu.matmuls import DenseMatmuls, StartDense


class PlainMatmuls:
    """The three matmuls in the operands' own dtype."""

    quantized = False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return grad @ weight

    def wgrad(self, x: Tensor, grad: Tensor) -> Tensor:
        return grad.t() @ x

    def accumulate_wgrad(self, x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
        kernels.accumulate_wgrad(x, grad, main_grad)


class LinearPlan(NamedTuple):
    """`group` has at least two ranks if it is given, and `sequence_parallel` is off if it is not."""

    group: ProcessGroup | None
    sequence_parallel: bool
    fuse_collectives: bool = False
    into_main_grad: bool = False
    start_matmuls: StartDense = PlainMatmuls

    @classmethod
    def over(cls, group: ProcessGroup | None, sequence_parallel: bool, **choices: Any) -> "LinearPlan":
        """The plan for any group: one rank is no parallelism."""
        parallel = group is not None and group.size() > 1
        return cls(group if parallel else None, parallel and bool(sequence_parallel), **choices)


def autocast(operand: Tensor) -> Tensor:
    """Casts as `F.linear` would under `torch.autocast`, but where autograd sees it."""
    device = operand.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and operand.dtype != torch.float64:
        return operand.to(torch.get_autocast_dtype(device))
    return operand


def weight_gradient(matmuls: DenseMatmuls, x: Tensor, grad: Tensor, parameter: Tensor | None) -> Tensor | None:
    """What autograd is to get for the weight. If `parameter` has a `main_grad`, the gradient goes there instead."""
    holder: Any = parameter
    # Megatron's FSDP makes its buffer only when it is handed a gradient.
    if getattr(holder, "main_grad", None) is None or hasattr(holder, "__fsdp_param__"):
        return matmuls.wgrad(x, grad)
    matmuls.accumulate_wgrad(x, grad, holder.main_grad)
    if not hasattr(holder, "grad_added_to_main_grad"):
        return None
    # Megatron's hook insists on a gradient, and reads it only for a weight that has another use as well.
    holder.grad_added_to_main_grad = True
    return torch.zeros_like(holder) if getattr(holder, "zero_out_wgrad", False) else torch.empty_like(holder)
