"""The quantizer: each tile of a matrix is divided by a scale of its own, and rounded to 8 bits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_ref.fp8.formats import LARGEST, decode, encode


class Scheme(NamedTuple):
    format: str
    # Rows and columns that share a scale; None for a whole matrix.
    tile: tuple[int, int] | None = None
    # Whether scales are powers of two, as in MXFP8.
    microscaled: bool = False
    # What a tile's largest magnitude becomes, if not the format's largest.
    target: float | None = None


class Quantized(NamedTuple):
    codes: Tensor  # uint8 [..., rows, columns]
    scales: Tensor  # fp32 [..., rows of tiles, columns of tiles]
    scheme: Scheme


def quantize(x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> Quantized:
    """Quantizes the last two axes of `x`, in fp32. A `scale` that is given replaces the measured one.

    A tile that holds a NaN or an infinity gets a measured scale that is not finite, and dequantizes to NaN.
    """
    x = x.detach().float()
    tile_of, grid = _tiling(x, scheme)
    amax = x.new_zeros(*x.shape[:-2], math.prod(grid))
    amax.scatter_reduce_(-1, tile_of.flatten().expand(*x.shape[:-2], -1), x.abs().flatten(-2), "amax")
    scales = _scale_of(amax, scheme) if scale is None else scale.expand_as(amax)
    codes = encode(x / scales.where(scales != 0, 1)[..., tile_of], scheme.format)
    return Quantized(codes, scales.unflatten(-1, grid), scheme)


def dequantize(quantized: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    codes, scales, scheme = quantized
    tile_of, _ = _tiling(codes, scheme)
    return decode(codes, scheme.format).to(dtype) * scales.to(dtype).flatten(-2)[..., tile_of]


def _scale_of(amax: Tensor, scheme: Scheme) -> Tensor:
    target = torch.full_like(amax, scheme.target or LARGEST[scheme.format])
    if not scheme.microscaled:
        return amax / target
    exponent = (amax.frexp().exponent - target.frexp().exponent).where(amax != 0, -127).clamp(min=-127)
    return torch.ldexp(torch.ones_like(amax), exponent).where(amax.isfinite(), math.nan)


def _tiling(x: Tensor, scheme: Scheme) -> tuple[Tensor, tuple[int, int]]:
    """The number of the tile that holds each element of a matrix, and the count of tiles down and across."""
    rows, columns = x.shape[-2:]
    if scheme.tile is None:
        return torch.zeros(rows, columns, dtype=torch.int64, device=x.device), (1, 1)
    height, width = scheme.tile
    down, across = math.ceil(rows / height), math.ceil(columns / width)
    row, column = torch.arange(rows, device=x.device), torch.arange(columns, device=x.device)
    return row[:, None] // height * across + column // width, (down, across)
