"""The one quantizer, and its inverse."""

from mindspeed_npu.backends import Kernel
from mindspeed_npu.backends.fp8 import portable
from mindspeed_npu.backends.fp8.quantized import Quantized, Scheme

quantize = Kernel(portable.quantize)
dequantize = Kernel(portable.dequantize)

__all__ = ["Quantized", "Scheme", "dequantize", "quantize"]
