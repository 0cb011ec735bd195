"""The 8-bit formats, under the integers by which the vendor's operators name them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.emulator.models.limits import Limits

HIFLOAT8_CODE = 290
E8M0_CODE = 293
E8M0_BIAS = 127
E8M0_NAN = 255


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype  # HiFloat8 travels as uint8.
    largest: float
    round_mode: str = "rint"

    def encode(self, values: Tensor) -> Tensor:
        """Rounds fp32 values to codes, as uint8. Finite values saturate, and the others do not become finite."""
        clamped = values.clamp(-self.largest, self.largest)
        if self.dtype == torch.int8:
            return clamped.round().to(torch.int8).view(torch.uint8)
        if self.dtype == torch.float8_e4m3fn:  # It has no infinity.
            return clamped.where(values.isfinite(), torch.nan).to(self.dtype).view(torch.uint8)
        values = clamped.where(values.isfinite(), values)
        if self.dtype == torch.float8_e5m2:
            return values.to(self.dtype).view(torch.uint8)
        return torch.from_numpy(values.numpy().astype(_hifloat8()).view(np.uint8))


INT8 = Format(torch.int8, 127.0)
E4M3 = Format(torch.float8_e4m3fn, 448.0)
E5M2 = Format(torch.float8_e5m2, 57344.0)
HIFLOAT8 = Format(torch.uint8, 32768.0, "round")
_FORMATS = {1: INT8, 12: INT8, 23: E5M2, 291: E5M2, 24: E4M3, 292: E4M3, HIFLOAT8_CODE: HIFLOAT8}


def _hifloat8() -> np.dtype[Any]:
    import en_dtypes

    hifloat8: np.dtype[Any] = np.dtype(en_dtypes.hifloat8)
    return hifloat8


def format_named(limits: Limits, code: int) -> Format:
    limits.unmodelled(**{f"the dtype numbered {code}": code not in _FORMATS})
    if _FORMATS[code] is not INT8:
        limits.chips("950")
    return _FORMATS[code]


def decode(limits: Limits, name: str, codes: Tensor, dtype_code: int | None) -> Tensor:
    """The values of an operand, in fp64. Its dtype argument, if given, says how to read its bytes."""
    if dtype_code is None:
        limits.dtype(name, codes, (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2))
        if codes.dtype != torch.int8:
            limits.chips("950")
        return codes.double()
    limits.require(codes.element_size() == 1, f"{name} must have an 8-bit dtype, not {codes.dtype}")
    form = format_named(limits, dtype_code)
    if form is not HIFLOAT8:
        return codes.view(form.dtype).double()
    return torch.from_numpy(codes.view(torch.uint8).numpy().view(_hifloat8()).astype(np.float32)).double()


def is_e8m0(scale: Tensor, dtype_code: int | None) -> bool:
    return dtype_code == E8M0_CODE or scale.dtype == torch.float8_e8m0fnu


def powers_of_two(exponents: Tensor) -> Tensor:
    """The values of E8M0 bytes, in fp64."""
    exponents = exponents.view(torch.uint8)
    return (exponents.double() - E8M0_BIAS).exp2().where(exponents != E8M0_NAN, torch.nan)
