"""How a tensor-parallel linear map is computed: over which ranks, by which matmuls, and into which buffer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.autograd.main_grad import main_grad_of, placeholder_grad
from mindspeed_npu.backends import linear as kernels
from mindspeed_npu.matmuls import DenseFactory, DenseMatmuls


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
    start_matmuls: DenseFactory = PlainMatmuls

    @classmethod
    def over(cls, group: ProcessGroup | None, sequence_parallel: bool, **choices: Any) -> "LinearPlan":
        """The plan for any group: one rank is no parallelism."""
        parallel = group is not None and group.size() > 1
        return cls(group if parallel else None, parallel and bool(sequence_parallel), **choices)


def is_autocast(operand: object) -> bool:
    """Whether `torch.autocast` is on, and would cast this for a matmul."""
    if not isinstance(operand, Tensor) or operand.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return False
    device = operand.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def autocast(operand: Tensor) -> Tensor:
    """Casts as `F.linear` would under `torch.autocast`, but where autograd sees it. It takes unchecked arguments."""
    return operand.to(torch.get_autocast_dtype(operand.device.type)) if is_autocast(operand) else operand


def weight_gradient(matmuls: DenseMatmuls, x: Tensor, grad: Tensor, parameter: Tensor | None) -> Tensor | None:
    """What autograd is to get for the weight. If `parameter` has a `main_grad`, the gradient goes there instead."""
    if parameter is None or (main_grad := main_grad_of(parameter)) is None:
        return matmuls.wgrad(x, grad)
    matmuls.accumulate_wgrad(x, grad, main_grad)
    return placeholder_grad(parameter)
