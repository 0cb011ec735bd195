"""The experts' kernels on the CPU. Matmuls are compiled where the CPU suits that, and the library's elsewhere."""

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.cpu_floats import Array
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.experts.cpu import grouped, library
from mindspeed_npu.backends.experts.cpu.activation import activate, activate_backward
from mindspeed_npu.backends.experts.cpu.grouped import LONGEST_RUN
from mindspeed_npu.backends.experts.groups import Groups

__all__ = ["accumulate_wgrad", "activate", "activate_backward", "matmul", "wgrad"]


def matmul(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    if not grouped.takes(x.dtype):
        return library.matmul(x, weight, groups)
    _require("weight", weight, x.dtype, groups.experts, x.shape[1], weight.shape[2])
    out = x.new_empty(x.shape[0], weight.shape[2])
    short, long = _runs(groups, len(x))
    grouped.matmul(x, weight, short[short[:, 2] > 0], out)
    for expert, start, rows in long:
        torch.mm(x[start : start + rows], weight[expert], out=out[start : start + rows])
    return out


def wgrad(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    if not grouped.takes(x.dtype):
        return library.wgrad(x, grad, groups)
    _require("grad", grad, x.dtype, len(x), grad.shape[1])
    out = x.new_empty(groups.experts, x.shape[1], grad.shape[1])
    short, long = _runs(groups, len(x))
    grouped.wgrad(x, grad, short, out)
    for expert, start, rows in long:
        torch.mm(x[start : start + rows].t(), grad[start : start + rows], out=out[expert])
    return out


def accumulation_objection(x: Tensor, grad: Tensor, main_grad: Tensor) -> str | None:
    if not grouped.takes(x.dtype) or grad.dtype != x.dtype:
        return "the compiled accumulation takes bf16, on a CPU with AVX-512 BF16 and no AMX"
    if main_grad.dtype != torch.float32 or not main_grad.is_contiguous() or main_grad.is_neg():
        return "the compiled accumulation adds to contiguous fp32"
    return None


@unless(lambda x, grad, groups, main_grad: accumulation_objection(x, grad, main_grad))
def accumulate_wgrad(x: Tensor, grad: Tensor, groups: Groups, main_grad: Tensor) -> None:
    _require("grad", grad, x.dtype, len(x), grad.shape[1])
    _require("main_grad", main_grad, torch.float32, groups.experts, x.shape[1], grad.shape[1])
    short, long = _runs(groups, len(x))
    grouped.wgrad(x, grad, short[short[:, 2] > 0], main_grad)
    for expert, start, rows in long:
        for done in range(0, rows, LONGEST_RUN):
            grouped.wgrad(x, grad, np.array([[expert, start + done, min(LONGEST_RUN, rows - done)]]), main_grad)
    torch.autograd.graph.increment_version(main_grad)


def _require(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> None:
    """Where the library would raise, compiled code would run past the end. No public check sees `main_grad`."""
    if (tensor.shape, tensor.dtype, tensor.is_cpu) != (shape, dtype, True):
        found = f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}"
        raise ValueError(f"{name} must be {list(shape)} {dtype} on cpu, to match the other operands; got {found}")


def _runs(groups: Groups, total: int) -> tuple[Array, list[list[int]]]:
    """The experts within `LONGEST_RUN`, and the others, for which a call into the library costs next to nothing."""
    if min(groups.counts) < 0 or sum(groups.counts) != total:
        raise ValueError(f"tokens_per_expert must share out {total} rows; got {groups.counts}")
    rows = np.array(groups.counts, np.int64)
    runs = np.column_stack([np.arange(len(rows)), rows.cumsum() - rows, rows])
    return runs[rows <= LONGEST_RUN], runs[rows > LONGEST_RUN].tolist()
