"""Floats of any width for compiled kernels. numba has neither bf16 nor fp16: they travel as uint16 and int16 patterns.

The conversions are integer and fp32 arithmetic, which any CPU has in vectors.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numba import types
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.addresses import checked_address
from mindspeed_npu.backends.tracing import Memory, Span
from mindspeed_npu.backends.vectors import FLOAT, INT16, INT32, Value

Array = NDArray[Any]
Floats = NDArray[np.float32]

_TYPE_CODES = {torch.bfloat16: "u2", torch.float16: "i2", torch.float32: "f4", torch.int16: "i2", torch.uint8: "u1"}


def array_of(tensor: Tensor) -> Array:
    """A contiguous tensor's own memory as an array: of fp32, or of bit patterns.

    Unlike `Tensor.numpy()`, this leaves the storage resizable, so that recompute can still free it.
    """
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    if not tensor.numel():  # it may have no address
        return np.empty(tensor.shape, _TYPE_CODES[tensor.dtype])
    interface = {"shape": tuple(tensor.shape), "typestr": f"={_TYPE_CODES[tensor.dtype]}", "version": 3}
    owner = SimpleNamespace(tensor=tensor, __array_interface__={**interface, "data": (checked_address(tensor), False)})
    return np.asarray(owner)


def values_of(tensor: Tensor) -> Array:
    """As `array_of`, for reading: a tensor that is strided, or whose negation is pending, is copied."""
    return array_of(tensor.resolve_neg().contiguous())


def read(memory: Memory, at: Span) -> Value:
    """Loads floats as fp32."""
    if memory.dtype == types.float32:
        return memory[at]
    bits = memory[at].to(INT32)
    return (bits << 16).as_float() if memory.dtype == types.uint16 else _from_fp16(bits)


def write(memory: Memory, at: Span, values: Value) -> None:
    """Stores fp32 as torch would narrow it: ties go to even, and NaN stays NaN."""
    if memory.dtype != types.float32:
        values = (_to_bf16(values) if memory.dtype == types.uint16 else _to_fp16(values)).to(INT16)
    memory[at] = values


def _to_bf16(values: Value) -> Value:
    bits = values.as_bits()
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).where(values == values, 0x7FC0)


def _from_fp16(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    normal = ((magnitude << 13) + 0x38000000).where(magnitude < 0x7C00, (magnitude << 13) + 0x70000000)
    subnormal = (magnitude.to(FLOAT) * 2.0**-24).as_bits()
    return (subnormal.where(magnitude < 0x0400, normal) | ((bits & 0x8000) << 16)).as_float()


def _to_fp16(values: Value) -> Value:
    bits = values.as_bits()
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - 0x38000000 + 0x0FFF + ((magnitude >> 13) & 1)) >> 13
    # Floats near one half are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
    subnormal = (magnitude.as_float() + 0.5).as_bits() - 0x3F000000
    short = subnormal.where(magnitude < 0x38800000, normal).where(magnitude < 0x47800000, 0x7C00)
    return short.where(values == values, 0x7E00) | ((bits >> 16) & 0x8000)
