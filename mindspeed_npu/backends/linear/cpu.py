"""A dense weight gradient is that of one expert. The library has no bf16 matmul with an fp32 result."""

import torch
from torch import Tensor

from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.experts import Groups
from mindspeed_npu.backends.experts import cpu as experts


@unless(experts.accumulation_objection)
def accumulate_wgrad(x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
    if x.numel() and grad.numel():
        groups = Groups(torch.tensor([len(x)], device="cpu"))
        experts.accumulate_wgrad(grad.contiguous(), x.contiguous(), groups, main_grad[None])
