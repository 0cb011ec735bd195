"""The experts' kernels on the CPU. Matmuls are compiled where the CPU suits that, and the library's elsewhere."""

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.cpu_floats import Array
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.experts import cpu_library, cpu_matmul
from mindspeed_npu.backends.experts.cpu_activation import activate, activate_backward
from mindspeed_npu.backends.experts.cpu_matmul import LONGEST_RUN
from mindspeed_npu.backends.experts.groups import Groups

__all__ = ["accumulate_wgrad", "activate", "activate_backward", "matmul", "wgrad"]


def matmul(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    if not cpu_matmul.takes(x.dtype):
        return cpu_library.matmul(x, weight, groups)
    out = x.new_empty(x.shape[0], weight.shape[2])
    short, long = _runs(groups.counts)
    cpu_matmul.matmul(x, weight, short[short[:, 2] > 0], out)
    for expert, start, rows in long:
        torch.mm(x[start : start + rows], weight[expert], out=out[start : start + rows])
    return out


def wgrad(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    if not cpu_matmul.takes(x.dtype):
        return cpu_library.wgrad(x, grad, groups)
    out = x.new_empty(groups.experts, x.shape[1], grad.shape[1])
    short, long = _runs(groups.counts)
    cpu_matmul.wgrad(x, grad, short, out)
    for expert, start, rows in long:
        torch.mm(x[start : start + rows].t(), grad[start : start + rows], out=out[expert])
    return out


def accumulation_objection(x: Tensor, main_grad: Tensor) -> str | None:
    if not cpu_matmul.takes(x.dtype):
        return "the compiled accumulation takes bf16, on a CPU with AVX-512 BF16 and no AMX"
    if main_grad.dtype != torch.float32 or not main_grad.is_contiguous() or main_grad.is_neg():
        return "the compiled accumulation adds to contiguous fp32"
    return None


@unless(lambda x, grad, groups, main_grad: accumulation_objection(x, main_grad))
def accumulate_wgrad(x: Tensor, grad: Tensor, groups: Groups, main_grad: Tensor) -> None:
    # A user may have put anything in `main_grad`, and the kernel would write past its end.
    if main_grad.shape != (shape := (groups.experts, x.shape[1], grad.shape[1])) or not main_grad.is_cpu:
        raise ValueError(f"main_grad must be {list(shape)} on cpu; got {list(main_grad.shape)} on {main_grad.device}")
    short, long = _runs(groups.counts)
    cpu_matmul.wgrad(x, grad, short[short[:, 2] > 0], main_grad)
    for expert, start, rows in long:
        for done in range(0, rows, LONGEST_RUN):
            cpu_matmul.wgrad(x, grad, np.array([[expert, start + done, min(LONGEST_RUN, rows - done)]]), main_grad)
    torch.autograd.graph.increment_version(main_grad)


def _runs(counts: list[int]) -> tuple[Array, list[list[int]]]:
    """The experts within `LONGEST_RUN`, and the others, for which a call into the library costs next to nothing."""
    rows = np.array(counts, np.int64)
    runs = np.column_stack([np.arange(len(rows)), rows.cumsum() - rows, rows])
    return runs[rows <= LONGEST_RUN], runs[rows > LONGEST_RUN].tolist()
