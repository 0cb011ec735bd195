"""The quantizer compiled: one pass finds the tiles' maxima and one encodes, with no copy wider than a row.

The kernels read bit patterns, uint16 for bf16 and uint32 for fp32, and walk a band of tiles at a time, so that the
innermost loop runs along a whole row whatever the tile's shape. Each call takes the rows `start:stop` of all matrices
laid end to end.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled
from mindspeed_npu.backends.cpu_floats import values_of
from mindspeed_npu.backends.fp8.quantized import Quantized, Scheme
from mindspeed_npu.backends.fp8.tables import decoding_table, encoding_table
from mindspeed_npu.backends.threads import in_parts

R = TypeVar("R")
Patterns = NDArray[np.uint16] | NDArray[np.uint32]


def quantize(x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> Quantized:
    if x.dtype == torch.bfloat16:
        bits, shift = _batch(x), np.uint32(16)
    else:
        bits, shift = _batch(x.float()).view(np.uint32), np.uint32(0)
    height, width = scheme.tile_of(x)
    if scale is None:
        amax = x.new_empty(scheme.grid_of(x), dtype=torch.float32)
        maxima = _batch(amax).view(np.uint32)
        maxima[:] = reduce(np.maximum, _by_rows(_find_maxima, bits, shift, height, width, maxima.shape))
        scales = scheme.scales_for(amax)
    else:
        scales = scale.expand(scheme.grid_of(x))
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    table = encoding_table(scheme.format, x.device).numpy()
    _by_rows(_encode, bits, shift, height, width, _batch(scheme.values_of(scales)), table, _batch(codes))
    return Quantized(codes, scales, scheme)


def dequantize(quantized: Quantized) -> Tensor:
    if not quantized.codes.is_contiguous() and quantized.codes.mT.is_contiguous():
        return dequantize(quantized.transposed()).mT
    codes, scheme = quantized.codes, quantized.scheme
    values = codes.new_empty(codes.shape, dtype=torch.float32)
    scales = _batch(scheme.values_of(quantized.scales))
    table = decoding_table(scheme.format, codes.device).numpy()
    _by_rows(_decode, _batch(codes), *scheme.tile_of(codes), scales, table, _batch(values))
    return values


def _batch(x: Tensor) -> NDArray[Any]:
    return values_of(x[None] if x.dim() == 2 else x)


def _by_rows(kernel: Callable[..., R], source: NDArray[Any], *others: object) -> list[R]:
    matrices, rows, columns = source.shape
    return in_parts(lambda part: kernel(part.start, part.stop, source, *others), matrices * rows, 4 * columns)


@compiled
def _band_at(start: int, stop: int, rows: int, height: int) -> tuple[int, int, int, int]:
    """The matrix and band in which the rows begin, and the range of that matrix's rows that is in both."""
    matrix, top = divmod(start, rows)
    band = top // height
    return matrix, band, top, min((band + 1) * height, rows, top + stop - start)


@compiled
def _find_maxima(
    start: int, stop: int, bits: Patterns, shift: np.uint32, height: int, width: int, grid: tuple[int, int, int]
) -> NDArray[np.uint32]:
    # Without its sign a pattern orders as its magnitude does, with NaN above infinity.
    amax, maxima = np.zeros(grid, np.uint32), np.empty(bits.shape[2], np.uint32)
    while start < stop:
        matrix, band, top, bottom = _band_at(start, stop, bits.shape[1], height)
        maxima[:] = 0
        for row in range(top, bottom):
            for column in range(bits.shape[2]):
                magnitude = np.uint32((bits[matrix, row, column] << shift) & 0x7FFFFFFF)
                maxima[column] = max(maxima[column], magnitude)
        for tile in range(amax.shape[2]):
            largest = np.uint32(0)
            for column in range(tile * width, min((tile + 1) * width, bits.shape[2])):
                largest = max(largest, maxima[column])
            amax[matrix, band, tile] = largest
        start += bottom - top
    return amax


@compiled
def _encode(
    start: int,
    stop: int,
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
    while start < stop:
        matrix, band, top, bottom = _band_at(start, stop, bits.shape[1], height)
        for tile in range(scales.shape[2]):
            scale = scales[matrix, band, tile]
            divisors[tile * width : (tile + 1) * width] = scale if scale != 0 else np.float32(1)
        for row in range(top, bottom):
            # The look-up has a loop of its own, so that the division can be vectorized.
            for column in range(bits.shape[2]):
                value = np.uint32(bits[matrix, row, column] << shift).view(np.float32)
                quotient = np.float32(value / divisors[column]).view(np.uint32)
                sticky_halves[column] = (quotient >> 16) | ((quotient & 0xFFFF) != 0)
            for column in range(bits.shape[2]):
                codes[matrix, row, column] = table[sticky_halves[column]]
        start += bottom - top


@compiled
def _decode(
    start: int,
    stop: int,
    codes: NDArray[np.uint8],
    height: int,
    width: int,
    scales: NDArray[np.float32],
    table: NDArray[np.float32],
    values: NDArray[np.float32],
) -> None:
    factors = np.empty(codes.shape[2], np.float32)
    while start < stop:
        matrix, band, top, bottom = _band_at(start, stop, codes.shape[1], height)
        for tile in range(scales.shape[2]):
            factors[tile * width : (tile + 1) * width] = scales[matrix, band, tile]
        for row in range(top, bottom):
            for column in range(codes.shape[2]):
                values[matrix, row, column] = table[codes[matrix, row, column]] * factors[column]
        start += bottom - top
