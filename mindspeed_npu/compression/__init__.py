"""Lossless compression of tensors, and of what autograd saves."""

from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.compression.activations import compress_activations
from mindspeed_npu.compression.call_sites import is_refresh_step
from mindspeed_npu.compression.tensors import Compressed, compress, compress_with, decompress, decompress_into

__all__ = [
    "Compressed",
    "SymbolTable",
    "compress",
    "compress_activations",
    "compress_with",
    "decompress",
    "decompress_into",
    "is_refresh_step",
]
