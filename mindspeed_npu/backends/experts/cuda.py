"""The experts' matmuls on torch's grouped matmul, where that is one kernel. Elsewhere it is a loop that waits."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.experts import trial
from mindspeed_npu.backends.experts.groups import Groups

_ALIGNMENT = 16
_MOST_GROUPS = 1023


def _product(left: Tensor, right: Tensor, groups: Groups) -> Tensor:
    product: Tensor = functional.grouped_mm(left, right, offs=groups.offsets(left.device))
    return product


def _wgrad(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    return _product(x.t(), grad, groups)


@cache
def _device_objection(device: torch.device) -> str | None:
    if not hasattr(functional, "grouped_mm"):
        return "grouped_mm needs torch 2.10"
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return "grouped_mm is one kernel only at compute capability 9 and 10"
    with torch.no_grad():
        wrong = trial.of_matmuls(_product, _wgrad, device)
    return wrong and f"grouped_mm got {wrong} wrong in its trial"


def _objection(x: Tensor, other: Tensor, groups: Groups) -> str | None:
    if {x.dtype, other.dtype} != {torch.bfloat16}:
        return "grouped_mm is one kernel only for bf16"
    if groups.experts > _MOST_GROUPS:
        return "grouped_mm needs fewer than 1024 groups"
    for operand in (x, other):
        steps = (size * operand.element_size() for size in operand.shape[1:])
        if any(nbytes % _ALIGNMENT for nbytes in (operand.data_ptr(), *steps)):
            return "grouped_mm needs addresses and widths that are multiples of 16 bytes"
    return _device_objection(x.device)


matmul, wgrad = unless(_objection)(_product), unless(_objection)(_wgrad)
