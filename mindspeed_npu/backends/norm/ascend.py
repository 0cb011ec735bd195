"""The vendor's RMSNorm, and torch's LayerNorm, which is one launch on an NPU."""

from functools import cache, partial

import torch
import torch_npu
from torch import Tensor

from mindspeed_npu.backends.ascend_operators import objection
from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.norm.portable import gain_of
from mindspeed_npu.backends.triton_switch import uses_triton

_has_triton = cache(partial(uses_triton, "npu"))


def _objection(
    operator: str, rows: Tensor, weight: Tensor, subtract_mean: bool, has_bias: bool, zero_centered: bool
) -> str | None:
    if rows.numel() == 0:
        return "given no rows, the vendor's norms may leave their results unwritten"
    if subtract_mean:
        if rows.itemsize == 2 and (zero_centered or weight.dtype != rows.dtype) and _has_triton():
            return "the vendor's LayerNorm would need fp32 copies of the rows"
        return "the vendor's LayerNorm does not take float64" if rows.dtype == torch.float64 else None
    return f"{operator} has no bias" if has_bias else objection(operator, rows)


def _forward_objection(
    rows: Tensor, weight: Tensor, bias: Tensor | None, subtract_mean: bool, eps: float, zero_centered: bool
) -> str | None:
    return _objection("npu_rms_norm", rows, weight, subtract_mean, bias is not None, zero_centered)


def _backward_objection(
    grad: Tensor, rows: Tensor, weight: Tensor, mean: Tensor | None, rstd: Tensor, has_bias: bool, zero_centered: bool
) -> str | None:
    return _objection("npu_rms_norm_backward", rows, weight, mean is not None, has_bias, zero_centered)


@unless(_forward_objection)
def forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, subtract_mean: bool, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    gain = _gain(weight, zero_centered)
    if not subtract_mean:
        normed, rstd = torch_npu.npu_rms_norm(rows, gain, epsilon=eps)
        return normed.contiguous(), None, rstd
    # Only the RMSNorm is documented to take an fp32 gain with 16-bit rows.
    shift = None if bias is None else bias.to(gain.dtype)
    normed, mean, rstd = torch.native_layer_norm(rows.to(gain.dtype), gain.shape, gain, shift, eps)
    return normed.to(rows.dtype).contiguous(), mean, rstd


@unless(_backward_objection)
def backward(
    grad: Tensor, rows: Tensor, weight: Tensor, mean: Tensor | None, rstd: Tensor, has_bias: bool, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    gain = _gain(weight, zero_centered)
    if mean is None:
        grad_rows, grad_weight = torch_npu.npu_rms_norm_backward(grad, rows, gain, rstd)
        return grad_rows, grad_weight, None
    # Of the bias, the operator reads only the shape and the dtype.
    grad_rows, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
        grad.to(gain.dtype), rows.to(gain.dtype), gain.shape, mean, rstd, gain, gain, [True, True, has_bias]
    )
    return grad_rows.to(rows.dtype), grad_weight, grad_bias if has_bias else None


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    return gain_of(weight, True) if zero_centered else weight
