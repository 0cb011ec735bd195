"""Launches the Triton kernels. A device must first show that they agree with the portable ones."""

import torch
import triton
from torch import Tensor

from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.experts import trial, triton_kernels
from mindspeed_npu.backends.experts.groups import Groups
from mindspeed_npu.backends.experts.portable import GATED
from mindspeed_npu.backends.triton_runtime import launch, tried, tuned
from mindspeed_npu.backends.triton_runtime.launching import Jitted

# Offsets within a tile are 32 bits wide, and a tile has at most 128 rows.
_WIDEST = 2**24 - 1


def _dense(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


def _over_rows(kernel: Jitted, hidden: Tensor, activation: str, *operands: Tensor | None) -> None:
    count, halves = len(hidden), 2 if activation in GATED else 1
    rows, columns = tuned(hidden.device, cuda=(4, 256), ascend=(8, 256), interpreter=(128, 64))
    constants = {"ACTIVATION": activation, "HALVES": halves, "ROWS": rows, "COLUMNS": columns, "num_warps": 4}
    launch(kernel, triton.cdiv(count, rows), *operands, count, hidden.shape[1] // halves, matmul=False, **constants)


def _activate(hidden: Tensor, probs: Tensor | None, activation: str) -> Tensor:
    inner = hidden.new_empty(len(hidden), hidden.shape[1] // (2 if activation in GATED else 1))
    probs = None if probs is None else _dense(probs)
    _over_rows(triton_kernels.activate, hidden, activation, _dense(hidden), probs, inner)
    return inner


def _activate_backward(
    grad: Tensor, hidden: Tensor, probs: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None]:
    grads = hidden.new_empty(hidden.shape), None if probs is None else probs.new_empty(len(probs), dtype=torch.float32)
    probs = None if probs is None else _dense(probs)
    _over_rows(triton_kernels.activate_backward, hidden, activation, _dense(grad), _dense(hidden), probs, *grads)
    return grads


def _accumulate_wgrad(x: Tensor, grad: Tensor, groups: Groups, main_grad: Tensor) -> None:
    (count, depth), width = x.shape, grad.shape[1]
    side, rows = tuned(x.device, cuda=(128, 64), ascend=(64, 128))
    tiles = groups.experts * triton.cdiv(depth, side) * triton.cdiv(width, side)
    operands = _dense(x), _dense(grad), groups.offsets(x.device), main_grad, tiles, count, depth, width
    launch(triton_kernels.accumulate_wgrad, tiles, *operands, matmul=True, SIDE=side, ROWS=rows, num_warps=8)
    torch.autograd.graph.increment_version(main_grad)


_activation_objection = tried("activation", lambda device: trial.of_activation(_activate, _activate_backward, device))
_wgrad_objection = tried("weight gradient", lambda device: trial.of_accumulation(_accumulate_wgrad, device))


def _against_operands(*operands: Tensor) -> str | None:
    if {operand.dtype for operand in operands} not in ({torch.bfloat16}, {torch.float16}):
        return "the Triton kernels take bf16 or fp16"
    return "the Triton kernels take under 2^24 columns" if any(each.shape[1] > _WIDEST for each in operands) else None


def _against_activation(hidden: Tensor, probs: Tensor | None, activation: str) -> str | None:
    return _against_operands(hidden) or _activation_objection(hidden.device)


def _against_accumulating(x: Tensor, grad: Tensor, groups: Groups, main_grad: Tensor) -> str | None:
    wanted = (groups.experts, x.shape[1], grad.shape[1]), torch.float32, x.device
    if (main_grad.shape, main_grad.dtype, main_grad.device) != wanted or len(x) != len(grad):
        return "the Triton kernel adds to an fp32 sum of the weight's shape"
    if not main_grad.is_contiguous() or main_grad.is_neg():
        return "the Triton kernel adds to a contiguous sum"
    return _against_operands(x, grad) or _wgrad_objection(x.device)


activate = unless(_against_activation)(_activate)
activate_backward = unless(lambda grad, *rest: _against_activation(*rest))(_activate_backward)
accumulate_wgrad = unless(_against_accumulating)(_accumulate_wgrad)
