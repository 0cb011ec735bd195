"""The layout that accelerators keep in memory. portable.py and triton_kernels.py both write it, and read each other's.

Values are padded with zeros to whole tiles. Sign and mantissa stay raw. An exponent takes up to three steps:

    code     2 bits   0 and 1: the tile's base plus 1 or 2. 3: the tile's `first`. 2: look at the next nibble
    nibble   4 bits   0 to 10: the base less 10 to 0. 11 to 14: the base plus 3 to 6. 15: look at the next far byte
    far      8 bits   the exponent itself

Sums are modulo 256, and lower bits come first. The base is just under the mean of the exponents that are not zero.
`first` is the base too, or zero where zeros are common. So nothing is learnt beforehand, and nothing goes stale.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 2048
ESCAPE, FIRST, FAR = 2, 3, 15
BELOW = 10
# With fewer exponents than this that are not zero, naming zero saves more than naming the base.
DENSE = TILE - TILE // 16


class Tiles(NamedTuple):
    """All flat and uint8, unless noted. Each pool ends in a spare byte."""

    raw: Tensor  # the sign over 7 bits of mantissa; for fp16, the mantissa's lower 8
    extra: Tensor | None  # fp32's lower halves as int16, or None for zeros; fp16's sign over 2 bits of mantissa
    codes: Tensor
    anchors: Tensor  # [2, tiles]: base and first
    starts: Tensor  # int32 [2, tiles]: each tile's first nibble and first far byte
    nibbles: Tensor
    far: Tensor


class Draft(NamedTuple):
    """Tiles whose pools have room for any data."""

    tiles: Tiles
    # int32 [4]: the nibbles and the far bytes to keep, the largest raw byte, and whether `extra` is used
    figures: Tensor
    # Given the first two figures, returns `starts`, `nibbles` and `far` without the unused room.
    trim: Callable[[int, int], tuple[Tensor, Tensor, Tensor]]


def mantissa_bits(dtype: torch.dtype) -> int:
    """Within a value's upper 16 bits."""
    return 10 if dtype == torch.float16 else 7
