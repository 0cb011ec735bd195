"""Conversion between fp32 and each 8-bit format, as look-up tables.

No rounding boundary has more than four mantissa bits. So the upper half of an fp32 pattern decides its code, once
its last bit is set if anything in the lower half is: that *sticky half* indexes the encoding table.
"""

import math
from functools import cache

import torch
from torch import Tensor

LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "hif8": 32768.0}
TORCH_DTYPE = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}

_HOST = torch.device("cpu")
_NAN = {"e4m3": 0x7F, "e5m2": 0x7F, "hif8": 0x80}
_INFINITY = {"e4m3": 0x7F, "e5m2": 0x7C, "hif8": 0x6F}
# By the bit length of the exponent's magnitude: the first code, and the mantissa's width.
_HIF8_BANDS = ((0x08, 3), (0x10, 3), (0x20, 3), (0x40, 2), (0x60, 1))


@cache
def encoding_table(format: str, device: torch.device) -> Tensor:
    """uint8 [65536]: the code of each sticky half. Finite values saturate; an infinity stays one, or is NaN in E4M3."""
    halves = torch.arange(1 << 16, dtype=torch.int32, device=_HOST)
    values = (halves << 16).view(torch.float32)
    finite = values.nan_to_num(0).clamp(-LARGEST[format], LARGEST[format])
    codes = _hif8_codes(finite) if format == "hif8" else finite.to(TORCH_DTYPE[format]).view(torch.uint8)
    codes[values == math.inf], codes[values == -math.inf] = _INFINITY[format], _INFINITY[format] + 128
    return codes.masked_fill(values.isnan(), _NAN[format]).to(device)


@cache
def decoding_table(format: str, device: torch.device) -> Tensor:
    """fp32 [256]: the value of each code. "e8m0" is the format of MXFP8's scales."""
    if format == "e8m0":
        values = [2.0**exponent for exponent in range(-127, 128)] + [math.nan]
    elif format == "hif8":
        values = _hif8_values()
    else:
        values = torch.arange(256, dtype=torch.uint8, device=_HOST).view(TORCH_DTYPE[format]).float().tolist()
    return torch.tensor(values, dtype=torch.float32, device=_HOST).to(device)


def _hif8_binade(exponent: int) -> tuple[int, int]:
    """The code of 2**exponent, and the width of the mantissa that counts up from it."""
    if exponent < -15:
        return exponent + 23, 0
    length = abs(exponent).bit_length()
    first, width = _HIF8_BANDS[length]
    half = (1 << length) // 2
    return first + ((abs(exponent) - half + half * (exponent < 0)) << width), width


def _hif8_values() -> list[float]:
    values = [0.0] * 256
    for exponent in range(-22, 16):
        first, width = _hif8_binade(exponent)
        for mantissa in range(1 << width):
            values[first + mantissa] = math.ldexp((1 << width) + mantissa, exponent - width)
    values[_INFINITY["hif8"]] = math.inf
    values[128:] = [-value for value in values[:128]]
    values[_NAN["hif8"]] = math.nan
    return values


def _hif8_codes(values: Tensor) -> Tensor:
    """Rounds half away from zero, by adding half a step to the fp32 pattern and cutting it short."""
    first, width = torch.tensor([_hif8_binade(e) for e in range(-23, 16)], dtype=torch.int32, device=_HOST).T
    bits = values.abs().view(torch.int32)

    def binade(bits: Tensor) -> Tensor:
        return ((bits >> 23) - 127 + 23).clamp(min=0)

    # Half of the smallest value rounds up to it, and so the binade below that value rounds up whole.
    underflows = bits < (127 - 23) << 23
    bits = (bits + (1 << (22 - width[binade(bits)]))).clamp(min=(127 - 22) << 23)
    codes: Tensor = first[binade(bits)] + ((bits & 0x7FFFFF) >> (23 - width[binade(bits)])) + 128 * (values < 0)
    return codes.masked_fill(underflows, 0).to(torch.uint8)
