"""Rotary positions and SwiGLU, each with a backward pass that keeps the least it can."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.attention.checks import check_gated, check_rotation
from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.backends import attention as attention_kernels
from mindspeed_npu.backends import experts as expert_kernels


@eager
def rotate(x: Tensor, angles: Tensor, *, interleaved: bool = False, scale: float = 1.0) -> Tensor:
    """Turns the first 2P features of `x` [S, B, N, D] in pairs by `angles` [S, B or 1, 1, P], and scales them.

    A pair is two neighbours if `interleaved`, and else lies P apart. `angles` is fp32 or fp64, and gets no gradient.
    """
    check_rotation(x, angles, scale)
    width = 2 * angles.shape[3]
    if not (x.numel() and width):
        return x.clone()
    rotated: Tensor = _Rotation.apply(x[..., :width], angles, bool(interleaved), scale)  # type: ignore[no-untyped-call]
    return rotated if width == x.shape[3] else torch.cat([rotated, x[..., width:]], dim=-1)


@eager
def swiglu(x: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, [..., F], for `x` [..., 2F] with the gate first. There is no second derivative."""
    check_gated(x)
    if x.numel() == 0:
        return x[..., : x.shape[-1] // 2].clone()
    activated: Tensor = _SwiGLU.apply(x.reshape(-1, x.shape[-1]).contiguous())  # type: ignore[no-untyped-call]
    return activated.view(*x.shape[:-1], -1)


class _Rotation(torch.autograd.Function):
    """Keeps only the angles, which all layers share. The vendor's own backward would keep the input too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, interleaved: bool, scale: float) -> Tensor:
        ctx.save_for_backward(angles)
        ctx.terms = interleaved, scale
        # Autograd forbids the caller to change a view in place.
        return attention_kernels.rotate(x, angles, interleaved, scale).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (angles,) = ctx.saved_tensors
        return _Rotation.apply(grad, -angles, *ctx.terms), None, None, None  # type: ignore[no-untyped-call]


@first_order("swiglu")
class _SwiGLU(torch.autograd.Function):
    """Keeps only its input."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return expert_kernels.activate(rows, None, "swiglu")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        return expert_kernels.activate_backward(grad.contiguous(), rows, None, "swiglu")[0]
