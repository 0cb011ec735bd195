"""Fused pointwise operators and norms. Each computes in float32 and rounds once."""

import torch
from torch import Tensor
from torch.nn import functional


def npu_rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Tensor:
    """Mode 0 pairs each element with the one half a head away, and mode 1 with its neighbour."""
    if not x.dim() == cos.dim() == 4 or cos.shape != sin.shape or x.shape[-1] % 2 or mode not in (0, 1):
        raise RuntimeError(
            "npu_rotary_position_embedding needs 4 dimensions, an even last one, cos and sin alike, and mode 0 or 1, "
            f"not {list(x.shape)}, {list(cos.shape)}, {list(sin.shape)} and {mode}"
        )
    wide, axis = x.float(), -1 if mode else -2
    first, second = wide.unflatten(-1, (-1, 2) if mode else (2, -1)).unbind(axis)
    turned = torch.stack([-second, first], axis).flatten(-2)
    return (wide * cos.float() + turned * sin.float()).to(x.dtype)


def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, value = x.float().chunk(2, dim)
    return (functional.silu(gate) * value).to(x.dtype)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma.float()).to(x.dtype)


def npu_dropout_add_layer_norm(
    x0: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    bias: Tensor | None,
    rowscale: Tensor | None,
    layerscale: Tensor | None,
    p: float,
    eps: float,
    prenorm: bool,
    residual_in_fp32: bool,
    is_rms_norm: bool,
    return_dropout_mask: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The norm of dropout(scaled x0) + residual; if asked, that sum and the mask too. RMS norm ignores the bias."""
    total = x0.float() * (1 if rowscale is None else rowscale.float().unsqueeze(-1))
    total = total * (1 if layerscale is None else layerscale.float())
    kept = torch.ones_like(total, dtype=torch.bool)
    if p:
        total = total * kept.bernoulli_(1 - p) * (1 / (1 - p) if p < 1 else 0)
    if residual is not None:
        total = total + residual.float()
    if is_rms_norm:
        normed = rms_norm(total, weight, eps)
    else:
        normed = functional.layer_norm(total, weight.shape, weight.float(), bias if bias is None else bias.float(), eps)
    dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x0.dtype
    return normed.to(x0.dtype), total.to(dtype) if prenorm else None, kept if return_dropout_mask else None
