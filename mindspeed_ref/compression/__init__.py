"""Lossless compression, as docs/internals/compression-format.md specifies it."""

from mindspeed_ref.compression.activations import compress_activations
from mindspeed_ref.compression.tensors import Compressed, compress, decompress

__all__ = ["Compressed", "compress", "compress_activations", "decompress"]
