"""What the quantizer takes and gives."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.backends.fp8.tables import LARGEST, decoding_table


class Scheme(NamedTuple):
    """How the last two axes of a tensor are quantized."""

    format: str
    # Rows and columns that share a scale; None for a whole matrix.
    tile: tuple[int, int] | None = None
    # Whether scales are powers of two, stored as E8M0 exponents: MXFP8.
    microscaled: bool = False
    # What a tile's largest magnitude becomes, if not the format's largest.
    target: float | None = None

    def tile_of(self, x: Tensor) -> tuple[int, int]:
        return self.tile or (max(x.shape[-2], 1), max(x.shape[-1], 1))

    def grid_of(self, x: Tensor) -> tuple[int, ...]:
        """The shape of the scales. A whole matrix has one even if it is empty."""
        if self.tile is None:
            return *x.shape[:-2], 1, 1
        return *x.shape[:-2], -(-x.shape[-2] // self.tile[0]), -(-x.shape[-1] // self.tile[1])

    def scales_for(self, amax: Tensor) -> Tensor:
        """The stored scales of tiles whose largest magnitudes, in fp32, are `amax`."""
        target = self.target or LARGEST[self.format]
        if not self.microscaled:
            # Some devices turn division by a Python number into multiplication, which rounds twice.
            return amax / torch.full_like(amax, target)
        exponent = (amax.view(torch.int32) & 0x7F800000) // (1 << 23)
        return (exponent - int(math.log2(target))).clamp(min=0).masked_fill(exponent == 0xFF, 0xFF).to(torch.uint8)

    def values_of(self, scales: Tensor) -> Tensor:
        """Stored scales as fp32."""
        return decoding_table("e8m0", scales.device)[scales.int()] if self.microscaled else scales


@dataclass(frozen=True)
class Quantized:
    """Matrices whose elements are the value of a code times the scale of its tile."""

    codes: Tensor  # uint8 [..., rows, columns]
    scales: Tensor  # fp32, or uint8 if microscaled; [..., tiles down, tiles across]
    scheme: Scheme

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def transposed(self) -> "Quantized":
        """A view with the last two axes swapped."""
        tile = self.scheme.tile and (self.scheme.tile[1], self.scheme.tile[0])
        return Quantized(self.codes.mT, self.scales.mT, self.scheme._replace(tile=tile))
