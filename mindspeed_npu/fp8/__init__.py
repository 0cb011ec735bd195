"""8-bit floats for the two layers: a `Recipe`, and starters that put its matmuls in place of the plain ones."""

from mindspeed_npu.backends.fp8 import Quantized, Scheme, dequantize, quantize
from mindspeed_npu.fp8.matmuls import QuantizedDense, QuantizedGrouped
from mindspeed_npu.fp8.recipe import Recipe
from mindspeed_npu.fp8.starters import DenseStarter, GroupedStarter

__all__ = [
    "DenseStarter",
    "GroupedStarter",
    "Quantized",
    "QuantizedDense",
    "QuantizedGrouped",
    "Recipe",
    "Scheme",
    "dequantize",
    "quantize",
]
