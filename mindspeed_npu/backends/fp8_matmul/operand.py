"""An operand that is yet to be quantized, and how it divides among experts."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.backends.fp8 import Quantized, Scheme, quantize


class Operand(NamedTuple):
    values: Tensor
    scheme: Scheme
    scale: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.values.device

    def quantized(self) -> Quantized:
        return quantize(self.values, self.scheme, self.scale)

    def quantized_runs(self, counts: list[int]) -> Iterator[Quantized]:
        """Yields each run that has rows. A scale for the whole matrix is shared by all runs; a tile never is."""
        if self.scheme.tile is None:
            whole = self.quantized()
            return (Quantized(codes, whole.scales, self.scheme) for codes in whole.codes.split(counts) if len(codes))
        return (quantize(rows, self.scheme) for rows in self.values.split(counts) if len(rows))
