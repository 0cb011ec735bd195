"""Fused pointwise operators. Each computes in float32 and rounds once."""

import torch
from torch import Tensor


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
