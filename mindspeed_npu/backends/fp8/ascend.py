"""The quantizer on the Ascend 950's operators."""

from typing import Any

import torch
import torch_npu
from torch import Tensor

from mindspeed_npu.backends import unless
from mindspeed_npu.backends.ascend_operators import objection
from mindspeed_npu.backends.fp8.quantized import Quantized, Scheme
from mindspeed_npu.backends.fp8.tables import TORCH_DTYPE

_BLOCK_TILES = ((1, 128), (128, 1), (128, 128))
_MX_AXIS_OF_TILE = {(1, 32): -1, (32, 1): -2}


def vendor_dtype(format: str) -> Any:
    return torch_npu.hifloat8 if format == "hif8" else TORCH_DTYPE[format]


def _objection(x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> str | None:
    if scheme.tile is None:
        return objection("npu_dynamic_quant" if scale is None else "npu_quantize", x)
    name, tiles = (
        ("npu_dynamic_mx_quant", _MX_AXIS_OF_TILE) if scheme.microscaled else ("npu_dynamic_block_quant", _BLOCK_TILES)
    )
    if scheme.tile not in tiles or scheme.format == "hif8" or scheme.target:
        return f"{name} does not have this scheme"
    return objection(name, x)


@unless(_objection)
def quantize(x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> Quantized:
    if scheme.tile is None:
        codes, scales = _whole(x.contiguous(), scheme, scale)
    elif scheme.microscaled:
        codes, scales = _microscaled(x.contiguous(), scheme, _MX_AXIS_OF_TILE[scheme.tile])
    elif scheme.tile == (128, 1):
        # The operator has no tile that is one column wide.
        return quantize(x.mT, scheme._replace(tile=(1, 128))).transposed()
    else:
        rows, columns = scheme.tile
        codes, scales = torch_npu.npu_dynamic_block_quant(
            x.contiguous(), dst_type=vendor_dtype(scheme.format), row_block_size=rows, col_block_size=columns
        )
    return Quantized(codes.view(torch.uint8).view(x.shape), scales, scheme)


def _whole(x: Tensor, scheme: Scheme, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    dtype, grid = vendor_dtype(scheme.format), scheme.grid_of(x)
    if scale is not None:
        return torch_npu.npu_quantize(x, scale.masked_fill(scale == 0, 1).view(1), None, dtype, -1), scale.expand(grid)
    # In a stack, each matrix is one "token".
    rows, mode = (x, "pertensor") if x.dim() == 2 else (x.flatten(1), "pertoken")
    codes, scales = torch_npu.npu_dynamic_quant(rows, dst_type=dtype, quant_mode=mode, dst_type_max=scheme.target or 0)
    return codes, scales.view(grid)


def _microscaled(x: Tensor, scheme: Scheme, axis: int) -> tuple[Tensor, Tensor]:
    codes, pairs = torch_npu.npu_dynamic_mx_quant(x, axis=axis, dst_type=vendor_dtype(scheme.format), block_size=32)
    # Scales come in pairs along a new last axis, the last pair padded.
    scales = pairs.view(torch.uint8).movedim(-1, axis).flatten(axis - 1, axis)
    return codes, scales.narrow(axis, 0, scheme.grid_of(x)[axis])
