"""What each code of E4M3, E5M2 and HiFloat8 means, and which code a number rounds to."""

import math
from functools import cache

import torch
from torch import Tensor

LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "hif8": 32768.0}
_NAN_CODE = {"e4m3": 0x7F, "e5m2": 0x7F, "hif8": 0x80}
# E4M3 has no infinity, and this is its NaN.
_INFINITY_CODE = {"e4m3": 0x7F, "e5m2": 0x7C, "hif8": 0x6F}


def _ocp_magnitude(bits: str, exponent_width: int) -> float:
    exponent, fraction = int(bits[:exponent_width], 2), _fraction(bits[exponent_width:])
    bias = 2 ** (exponent_width - 1) - 1
    return math.ldexp(1 + fraction, exponent - bias) if exponent else math.ldexp(fraction, 1 - bias)


def _hif8_magnitude(bits: str) -> float:
    """A prefix gives the exponent's width. The exponent is a sign, then a magnitude whose leading one is implied."""
    for prefix, width in (("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0)):
        if bits.startswith(prefix):
            field, fraction = bits[len(prefix) :][:width], _fraction(bits[len(prefix) + width :])
            exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if width else 0
            return math.ldexp(1 + fraction, exponent)
    return math.ldexp(1, int(bits, 2) - 23) if "1" in bits else 0.0


def _fraction(bits: str) -> float:
    return math.ldexp(int(bits, 2), -len(bits))


@cache
def _values(format: str) -> Tensor:
    bits = [f"{code:07b}" for code in range(128)]
    if format == "e4m3":
        magnitudes = [_ocp_magnitude(b, 4) for b in bits[:0x7F]] + [math.nan]
    elif format == "e5m2":
        magnitudes = [_ocp_magnitude(b, 5) for b in bits[:0x7C]] + [math.inf] + 3 * [math.nan]
    else:
        magnitudes = [math.inf if b == "1101111" else _hif8_magnitude(b) for b in bits]
    values = magnitudes + [-magnitude for magnitude in magnitudes]
    values[_NAN_CODE[format]] = math.nan
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def decode(codes: Tensor, format: str) -> Tensor:
    """The fp32 value of each uint8 code."""
    return _values(format).to(codes.device)[codes.long()]


def encode(x: Tensor, format: str) -> Tensor:
    """The uint8 code of the nearest finite value, if `x` is finite. Ties go to even, or in HiFloat8 away from zero."""
    magnitudes = _values(format)[:128].to(x.device)
    codes = magnitudes.isfinite().nonzero().flatten()
    magnitudes, order = magnitudes[codes].sort()
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    toward_zero, away = (codes[order][torch.bucketize(x.abs().contiguous(), midpoints, right=r)] for r in (False, True))
    if format == "hif8":
        code, negative = away, x.signbit() & (away != 0)  # Its "minus zero" is the NaN.
    else:
        code, negative = torch.where(away % 2 == 0, away, toward_zero), x.signbit()
    code = torch.where(x.isinf(), _INFINITY_CODE[format], code)
    return torch.where(x.isnan(), _NAN_CODE[format], code + 128 * negative).to(torch.uint8)
