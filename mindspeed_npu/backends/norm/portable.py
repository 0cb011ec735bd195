"""The norms in torch operators. Rows are [M, K], and may be strided or empty.

The weight has their dtype or is fp32. Under autocast, the bias may have any dtype.
"Wide" is fp32, or fp64 for fp64 rows. All arithmetic is wide, and a result in the rows' dtype is rounded once.
"""

import torch
from torch import Tensor


def gain_of(weight: Tensor, zero_centered: bool) -> Tensor:
    """What the normalized rows are multiplied by. It is wide: in 16 bits, adding one would lose small weights."""
    gain = weight.to(torch.promote_types(weight.dtype, torch.float32))
    return gain + 1 if zero_centered else gain


def forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, subtract_mean: bool, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns new, contiguous normed rows, their mean if it is subtracted, and rstd; the last two wide, [M, 1]."""
    gain = gain_of(weight, zero_centered)
    wide = rows.contiguous().to(gain.dtype)
    mean = wide.mean(1, keepdim=True) if subtract_mean else None
    if mean is not None:
        wide = wide - mean
    rstd = (wide * wide).mean(1, keepdim=True).add_(eps).rsqrt_()
    normed = (wide * rstd).mul_(gain)
    if bias is not None:
        normed.add_(bias)
    return normed.to(rows.dtype), mean, rstd


def backward(
    grad: Tensor, rows: Tensor, weight: Tensor, mean: Tensor | None, rstd: Tensor, has_bias: bool, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of the rows, the weight and the bias, if there is one; the last two may be wide."""
    grad = grad.to(rstd.dtype)
    unit = rows.to(rstd.dtype) * rstd if mean is None else (rows - mean).mul_(rstd)
    scaled = grad * gain_of(weight, zero_centered)
    grad_rows = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if mean is not None:
        grad_rows.sub_(scaled.mean(1, keepdim=True))
    return grad_rows.mul_(rstd).to(rows.dtype), (grad * unit).sum(0), grad.sum(0) if has_bias else None
