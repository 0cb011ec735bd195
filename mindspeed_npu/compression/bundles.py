"""Several storages in one call of the codec, where each call is a chain of launches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.compression.passes import after_backward, in_backward
from mindspeed_npu.compression.tensors import compress_with, decompress


class Bundle:
    """Flat tensors of one dtype. Backward reads them close together, so it decodes them once."""

    def __init__(self, tensors: Sequence[Tensor], table: SymbolTable) -> None:
        joined = torch.cat([tensor.view(torch.int16) for tensor in tensors])
        self.compressed = compress_with(joined.view(tensors[0].dtype), table)
        self._decoded: Tensor | None = None

    def read_into(self, start: int, out: Tensor) -> None:
        decoded = self._decoded
        if decoded is None:
            decoded = decompress(self.compressed)
            if in_backward():
                self._decoded = decoded
                after_backward(self, Bundle._forget_decoded)
        out.view(torch.int16).copy_(decoded[start : start + len(out)].view(torch.int16))

    def _forget_decoded(self) -> None:
        self._decoded = None


class Member(NamedTuple):
    bundle: Bundle
    start: int
