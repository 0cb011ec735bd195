"""The quantizer compiled: one pass finds the tiles' maxima and one encodes, with no copy wider than a row.

The kernels read bit patterns, uint16 for bf16 and uint32 for fp32, and walk a band of tiles at a time, so that the
innermost loop runs along a whole row whatever the tile's shape.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled
from mindspeed_npu.backends.fp8.quantized import Quantized, Scheme
from mindspeed_npu.backends.fp8.tables import decoding_table, encoding_table

Patterns = NDArray[np.uint16] | NDArray[np.uint32]


def quantize(x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> Quantized:
    if x.dtype == torch.bfloat16:
        bits, shift = _batch(x.view(torch.uint16)), np.uint32(16)
    else:
        bits, shift = _batch(x.float().view(torch.uint32)), np.uint32(0)
    height, width = scheme.tile_of(x)
    if scale is None:
        amax = x.new_zeros(scheme.grid_of(x), dtype=torch.float32)
        _find_maxima(bits, shift, height, width, _batch(amax.view(torch.uint32)))
        scales = scheme.scales_for(amax)
    else:
        scales = scale.expand(scheme.grid_of(x))
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    table = encoding_table(scheme.format, x.device).numpy()
    _encode(bits, shift, height, width, _batch(scheme.values_of(scales)), table, _batch(codes))
    return Quantized(codes, scales, scheme)


def dequantize(quantized: Quantized) -> Tensor:
    if not quantized.codes.is_contiguous() and quantized.codes.mT.is_contiguous():
        return dequantize(quantized.transposed()).mT
    codes, scheme = quantized.codes, quantized.scheme
    values = codes.new_empty(codes.shape, dtype=torch.float32)
    scales = _batch(scheme.values_of(quantized.scales))
    table = decoding_table(scheme.format, codes.device).numpy()
    _decode(_batch(codes), *scheme.tile_of(codes), scales, table, _batch(values))
    return values


def _batch(x: Tensor) -> NDArray[Any]:
    # `Tensor.numpy()` would fix the storage's size for good, and recompute could no longer free it.
    return np.from_dlpack((x[None] if x.dim() == 2 else x).contiguous())


@compiled
def _find_maxima(bits: Patterns, shift: np.uint32, height: int, width: int, amax: NDArray[np.uint32]) -> None:
    # Without its sign a pattern orders as its magnitude does, with NaN above infinity.
    maxima = np.empty(bits.shape[2], np.uint32)
    for matrix in range(bits.shape[0]):
        for band in range(amax.shape[1]):
            maxima[:] = 0
            for row in range(band * height, min((band + 1) * height, bits.shape[1])):
                for column in range(bits.shape[2]):
                    magnitude = np.uint32((bits[matrix, row, column] << shift) & 0x7FFFFFFF)
                    maxima[column] = max(maxima[column], magnitude)
            for tile in range(amax.shape[2]):
                largest = np.uint32(0)
                for column in range(tile * width, min((tile + 1) * width, bits.shape[2])):
                    largest = max(largest, maxima[column])
                amax[matrix, band, tile] = largest


@compiled
def _encode(
    bits: Patterns,
    shift: np.uint32,
    height: int,
    width: int,
    scales: NDArray[np.float32],
    table: NDArray[np.uint8],
    codes: NDArray[np.uint8],
) -> None:
    divisors = np.empty(bits.shape[2], np.float32)
    sticky_halves = np.empty(bits.shape[2], np.uint16)
    for matrix in range(bits.shape[0]):
        for band in range(scales.shape[1]):
            for tile in range(scales.shape[2]):
                scale = scales[matrix, band, tile]
                divisors[tile * width : (tile + 1) * width] = scale if scale != 0 else np.float32(1)
            for row in range(band * height, min((band + 1) * height, bits.shape[1])):
                # The look-up has a loop of its own, so that the division can be vectorized.
                for column in range(bits.shape[2]):
                    value = np.uint32(bits[matrix, row, column] << shift).view(np.float32)
                    quotient = np.float32(value / divisors[column]).view(np.uint32)
                    sticky_halves[column] = (quotient >> 16) | ((quotient & 0xFFFF) != 0)
                for column in range(bits.shape[2]):
                    codes[matrix, row, column] = table[sticky_halves[column]]


@compiled
def _decode(
    codes: NDArray[np.uint8],
    height: int,
    width: int,
    scales: NDArray[np.float32],
    table: NDArray[np.float32],
    values: NDArray[np.float32],
) -> None:
    factors = np.empty(codes.shape[2], np.float32)
    for matrix in range(codes.shape[0]):
        for band in range(scales.shape[1]):
            for tile in range(scales.shape[2]):
                factors[tile * width : (tile + 1) * width] = scales[matrix, band, tile]
            for row in range(band * height, min((band + 1) * height, codes.shape[1])):
                for column in range(codes.shape[2]):
                    values[matrix, row, column] = table[codes[matrix, row, column]] * factors[column]
