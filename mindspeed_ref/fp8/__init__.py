"""8-bit floats as plain formulas: the formats, the quantizer, the recipes and the quantized matmuls."""

from mindspeed_ref.fp8.formats import decode, encode
from mindspeed_ref.fp8.matmuls import QuantizedDense, QuantizedGrouped
from mindspeed_ref.fp8.quantizer import Quantized, Scheme, dequantize, quantize
from mindspeed_ref.fp8.recipe import Recipe, delayed_scale

__all__ = [
    "Quantized",
    "QuantizedDense",
    "QuantizedGrouped",
    "Recipe",
    "Scheme",
    "decode",
    "delayed_scale",
    "dequantize",
    "encode",
    "quantize",
]
