"""RMS norm, SwiGLU, rotary embedding and the masked softmax."""

import torch
from torch import Tensor

from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.limits import FLOATS, Limits


def _normalized_axes(limits: Limits, x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    limits.axes("input", x, 2, 8)
    limits.axes("gamma", gamma, 1, x.dim())
    limits.dtype("input", x, FLOATS)
    limits.dtype("gamma", gamma, (x.dtype, torch.float32))
    limits.shape("gamma", gamma, x.shape[-gamma.dim() :])
    return tuple(range(-gamma.dim(), 0))


@models("npu_rms_norm")
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    axes = _normalized_axes(Limits("npu_rms_norm"), x, gamma)
    x = x.float()
    rstd = 1 / (x.square().mean(axes, keepdim=True) + epsilon).sqrt()
    return x * rstd * gamma, rstd


@models("npu_rms_norm_backward")
def rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    limits = Limits("npu_rms_norm_backward")
    axes = _normalized_axes(limits, x, gamma)
    limits.shape("dy", dy, x.shape)
    limits.dtype("dy", dy, (x.dtype,))
    limits.dtype("rstd", rstd, (torch.float32,))
    rows = x.shape[: -gamma.dim()]
    limits.require(rstd.numel() == rows.numel(), f"rstd must hold {rows.numel()} values, not {rstd.numel()}")
    rstd = rstd.reshape(*rows, *[1] * gamma.dim())
    normalized, scaled = x.float() * rstd, dy.float() * gamma
    dx = rstd * (scaled - normalized * (scaled * normalized).mean(axes, keepdim=True))
    return dx, (dy * normalized).sum_to_size(gamma.shape)


def _gate_and_value(limits: Limits, x: Tensor, dim: int) -> tuple[Tensor, ...]:
    limits.dtype("input", x, FLOATS)
    limits.axes("input", x, 1, 8)
    limits.require(x.numel(), "input must not be empty")
    limits.require(x.is_contiguous(), "input must be contiguous")
    limits.require(x.shape[dim] % 2 == 0, "input must have an even length along dim")
    return x.float().chunk(2, dim)


@models("npu_swiglu")
def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, value = _gate_and_value(Limits("npu_swiglu"), x, dim)
    return gate * gate.sigmoid() * value


@models("npu_swiglu_backward")
def swiglu_backward(grad_output: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    limits = Limits("npu_swiglu_backward")
    gate, value = _gate_and_value(limits, x, dim)
    limits.shape("grad_output", grad_output, gate.shape)
    limits.dtype("grad_output", grad_output, (x.dtype,))
    grad, sigmoid = grad_output.float(), gate.sigmoid()
    return torch.cat([grad * value * (sigmoid * (1 + gate * (1 - sigmoid))), grad * (gate * sigmoid)], dim)


def _quarter_turn(x: Tensor, mode: str) -> Tensor:
    Limits("npu_rotary_mul").unmodelled(rotary_mode=mode not in ("half", "interleave"))
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


@models("npu_rotary_mul")
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", rotate: Tensor | None = None) -> Tensor:
    limits = Limits("npu_rotary_mul")
    limits.unmodelled(rotate=rotate)
    limits.require(not ((cos.abs() > 1).any() or (sin.abs() > 1).any()), "r1 and r2 must lie within [-1, 1]")
    x = x.float()
    return x * cos + _quarter_turn(x, mode) * sin


@models("npu_rotary_mul_backward")
def rotary_mul_backward(grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> tuple[Tensor, ...]:
    grad = grad.float()
    dx = grad * cos - _quarter_turn(grad * sin, mode)
    return dx, (grad * x).sum_to_size(cos.shape), (grad * _quarter_turn(x, mode)).sum_to_size(sin.shape)


@models("npu_scaled_masked_softmax")
def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    """A hidden score becomes -10000, so a row that is all hidden is uniform."""
    limits = Limits("npu_scaled_masked_softmax")
    limits.dtype("x", x, FLOATS)
    limits.dtype("mask", mask, (torch.bool,))
    limits.axes("x", x, 4, 4)
    limits.require(all(n in range(32, 4097, 32) for n in x.shape[2:]), "H and W must be multiples of 32, up to 4096")
    # The documents call the flag unfinished. MindSpeed sets it beside a causal mask, where it cannot matter.
    future = torch.ones(x.shape[2:], dtype=torch.bool).triu_(1)
    limits.unmodelled(**{"fixed_triu_mask and another mask": fixed_triu_mask and bool((mask != future).any())})
    return (x.float() * scale).masked_fill_(mask, -10000).softmax(-1)


@models("npu_scaled_masked_softmax_backward")
def scaled_masked_softmax_backward(grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu: bool) -> Tensor:
    grad, y = grad.float(), y.float()
    return (y * (grad - (grad * y).sum(-1, keepdim=True)) * scale).masked_fill_(mask, 0)
