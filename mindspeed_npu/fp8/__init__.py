"""8-bit floats for the two layers: a `Recipe`, and factories that put its matmuls in place of the plain ones."""

from mindspeed_npu.backends.fp8 import Quantized, Scheme, dequantize, quantize
from mindspeed_npu.fp8.factories import Fp8DenseFactory, Fp8GroupedFactory
from mindspeed_npu.fp8.matmuls import QuantizedDense, QuantizedGrouped
from mindspeed_npu.fp8.recipe import Recipe

__all__ = [
    "Fp8DenseFactory",
    "Fp8GroupedFactory",
    "Quantized",
    "QuantizedDense",
    "QuantizedGrouped",
    "Recipe",
    "Scheme",
    "dequantize",
    "quantize",
]
