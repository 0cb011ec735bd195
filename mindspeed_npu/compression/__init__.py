"""Lossless compression of tensors, and of what autograd saves."""

from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.compression.schedule import is_refresh_step
from mindspeed_npu.compression.tensors import Compressed, compress, compress_with, decompress, decompress_into

__all__ = [
    "Compressed",
    "SymbolTable",
    "compress",
    "compress_with",
    "decompress",
    "decompress_into",
    "is_refresh_step",
]
