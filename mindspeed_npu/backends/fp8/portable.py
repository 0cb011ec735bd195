"""The quantizer in torch operators. It needs no 8-bit dtype and no shift, which A2 and A3 lack or run slowly."""

import torch
from torch import Tensor

from mindspeed_npu.backends.fp8.quantized import Quantized, Scheme
from mindspeed_npu.backends.fp8.tables import decoding_table, encoding_table


def quantize(x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> Quantized:
    """Divides each tile of `x` [rows, columns] or [matrices, rows, columns] by its scale in fp32, and rounds to 8 bits.

    A `scale` that is given, one fp32 number for a whole matrix, replaces the measured one. Finite quotients
    saturate. A tile that holds a NaN or an infinity gets a measured scale that is not finite. A zero scale
    divides as one.
    """
    grid = scheme.grid_of(x)
    if x.numel() == 0:
        scales = scheme.scales_for(x.new_zeros(grid, dtype=torch.float32)) if scale is None else scale.expand(grid)
        return Quantized(x.new_empty(x.shape, dtype=torch.uint8), scales, scheme)
    tiles = _tiles(x.float(), scheme)
    scales = scheme.scales_for(tiles.abs().amax((-3, -1))) if scale is None else scale.expand(grid)
    divisors = scheme.values_of(scales)
    quotients = tiles / divisors.masked_fill(divisors == 0, 1)[..., None, :, None]
    lower, upper = quotients.reshape(-1).view(torch.int16).view(-1, 2).unbind(1)
    codes = encoding_table(scheme.format, x.device)[(upper.int() & 0xFFFF) | (lower.int() != 0).int()]
    return Quantized(_matrices(codes.view(tiles.shape), x).contiguous(), scales, scheme)


def dequantize(quantized: Quantized) -> Tensor:
    """Returns the fp32 values, in any layout."""
    codes, scheme = quantized.codes, quantized.scheme
    values = decoding_table(scheme.format, codes.device)[codes.int()]
    if values.numel() == 0:
        return values
    return _matrices(_tiles(values, scheme) * scheme.values_of(quantized.scales)[..., None, :, None], codes)


def _tiles(x: Tensor, scheme: Scheme) -> Tensor:
    """Pads with zeros to [..., tiles down, tile rows, tiles across, tile columns]."""
    height, width = scheme.tile_of(x)
    padding = (0, -x.shape[-1] % width, 0, -x.shape[-2] % height)
    padded = torch.nn.functional.pad(x, padding) if any(padding) else x
    return padded.reshape(*x.shape[:-2], padded.shape[-2] // height, height, padded.shape[-1] // width, width)


def _matrices(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.flatten(-4, -3).flatten(-2)[..., : like.shape[-2], : like.shape[-1]]
