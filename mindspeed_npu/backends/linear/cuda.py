"""cuBLAS gives an fp32 product of 16-bit operands. Widened first, they would leave the tensor cores idle."""

import torch
from torch import Tensor

from mindspeed_npu.backends.dispatch import unless


def _objection(x: Tensor, grad: Tensor, main_grad: Tensor) -> str | None:
    if "dtype" not in torch.ops.aten.mm.overloads():
        return "before torch 2.8, a product has its operands' dtype"
    if x.itemsize != 2 or main_grad.dtype != torch.float32:
        return "the tensor cores take 16-bit operands, and give fp32"
    if not (x.numel() and grad.numel()):
        return "there is nothing to multiply"
    return None if torch.cuda.get_device_capability(x.device) >= (8, 0) else "bf16 needs compute capability 8.0"


@unless(_objection)
def accumulate_wgrad(x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
    # Not addmm: torch's releases disagree on the dtype that its summand must have.
    main_grad.add_(torch.mm(grad.t(), x, out_dtype=torch.float32))
