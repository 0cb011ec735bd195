"""16-bit floats for compiled kernels: numba has neither bf16 nor fp16, so they travel as uint16 bit patterns.

Everything here is integer and fp32 arithmetic that vectorizes on any CPU.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numba import float32, uint32
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled

Bits = NDArray[np.uint16]
Floats = NDArray[np.float32]

_TYPE_CODES = {torch.bfloat16: "u2", torch.float16: "u2", torch.float32: "f4"}


def array_of(tensor: Tensor) -> NDArray[Any]:
    """A contiguous, non-empty tensor's own memory as an array: of fp32, or of the patterns of a 16-bit float.

    Unlike `Tensor.numpy()`, this leaves the storage resizable, so that recompute can still free it.
    """
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    interface = {"shape": tuple(tensor.shape), "typestr": f"={_TYPE_CODES[tensor.dtype]}", "version": 3}
    owner = SimpleNamespace(tensor=tensor, __array_interface__={**interface, "data": (tensor.data_ptr(), False)})
    return np.asarray(owner)


def _bitcast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(target))

    return intrinsic(lambda typing_context, value: (target(source), generate))


as_float = _bitcast(uint32, float32)
as_integer = _bitcast(float32, uint32)


@compiled
def widen(bits: Bits, out: Floats, fp16: bool) -> None:
    """Fills the fp32 row `out` from a row of bf16 or fp16."""
    if not fp16:
        for i in range(len(out)):
            out[i] = as_float(uint32(bits[i]) << uint32(16))
        return
    for i in range(len(out)):
        magnitude = uint32(bits[i] & 0x7FFF)
        if magnitude < 0x0400:
            wide = as_integer(float32(magnitude) * float32(2.0**-24))
        else:
            wide = uint32(
                (magnitude << uint32(13)) + (uint32(0x38000000) if magnitude < 0x7C00 else uint32(0x70000000))
            )
        out[i] = as_float(wide | uint32(uint32(bits[i] & 0x8000) << uint32(16)))


@compiled
def narrow(values: Floats, out: Bits, fp16: bool) -> None:
    """Fills a row of bf16 or fp16 from the fp32 row `values` as torch would: ties go to even, and NaN stays NaN."""
    if not fp16:
        for i in range(len(out)):
            wide = as_integer(values[i])
            rounded = uint32(wide + uint32(0x7FFF) + ((wide >> uint32(16)) & uint32(1))) >> uint32(16)
            out[i] = uint32(rounded) if values[i] == values[i] else uint32(0x7FC0)
        return
    for i in range(len(out)):
        wide = as_integer(values[i])
        magnitude = uint32(wide & uint32(0x7FFFFFFF))
        if magnitude >= 0x47800000:
            short = uint32(0x7E00) if magnitude > 0x7F800000 else uint32(0x7C00)
        elif magnitude < 0x38800000:
            # Floats near one half are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
            short = uint32(as_integer(as_float(magnitude) + float32(0.5)) - uint32(0x3F000000))
        else:
            odd = (magnitude >> uint32(13)) & uint32(1)
            short = uint32(uint32(magnitude - uint32(0x38000000) + uint32(0x0FFF) + odd) >> uint32(13))
        out[i] = short | ((wide >> uint32(16)) & uint32(0x8000))
