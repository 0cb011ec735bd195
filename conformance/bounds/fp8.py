"""The legal error of a matmul on 8-bit operands, given those operands: quantization itself gets no allowance.

A kernel may apply each operand's scale before or after it sums, in fp32. The product is then rounded once.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from conformance.bounds.arithmetic import Bounded
from conformance.tolerances import WORKING_DTYPE, WORKING_ROUNDOFF, underflow_floor

# One scale of each operand, and their product.
_SCALE_ROUNDINGS = 3


def quantized_product(matmul: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, terms: int | Tensor) -> Bounded:
    """The fp32 result of the reference's `matmul(a, b)`, each element of which is a sum of `terms` products."""
    a, b = a.double(), b.double()
    # Quantization treats both signs alike, so this is the product of the quantized operands' magnitudes.
    magnitude = matmul(a.abs(), b.abs())
    # A dequantized element, or a term, may be flushed to zero.
    flushed = underflow_floor(WORKING_DTYPE) * (1 + _largest(a) + _largest(b))
    error = (terms + _SCALE_ROUNDINGS) * WORKING_ROUNDOFF * magnitude + terms * flushed
    return Bounded(matmul(a, b), error.masked_fill(magnitude > torch.finfo(WORKING_DTYPE).max, torch.inf))


def _largest(x: Tensor) -> float:
    return x.abs().nan_to_num(0, 0).max().item() if x.numel() else 0.0
