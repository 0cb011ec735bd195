"""The random signs of rows and columns, and where those of a part lie in the whole tensor."""

import hashlib
import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformance.recording.frames import BUCKETS

Index = tuple[Tensor | None, ...]

# Column j adds to lane j % LANES of its row. Fewer would misjudge an error that is the same in all rows.
LANES = 16
# Signs repeat after this many indices. No power of two, so that swapped samples or heads do not keep theirs.
PERIOD = 127 * BUCKETS


class Geometry(NamedTuple):
    """Of a tensor seen as [outer, samples, inner, columns]. Its tensors are on the host."""

    # For each local column, its sign and lane.
    signs: Tensor
    lanes: Tensor
    is_lane_by_lane: bool
    # For each of outer x inner, its row in the whole tensor.
    positions: Tensor
    inner: int
    # With no axis but samples and columns, the whole has one row. Then each group of its lanes gets a bucket.
    is_one_row: bool


@cache
def row_signs() -> Tensor:
    """[PERIOD, LANES]"""
    return _signs("rows", PERIOD * LANES).view(PERIOD, LANES)


def geometry(sizes: tuple[int, ...], whole: tuple[int, ...], index: Index, samples: int | None, rows: int) -> Geometry:
    """The first `rows` axes number the rows, and the others the columns."""
    columns = _flat(sizes, whole, index, list(range(rows, len(sizes))))
    lanes = columns % LANES
    return Geometry(
        _signs("columns", PERIOD)[columns % PERIOD],
        lanes,
        torch.equal(lanes, torch.arange(len(lanes), device="cpu") % LANES),
        _flat(sizes, whole, index, [axis for axis in range(rows) if axis != samples]),
        math.prod(sizes[0 if samples is None else samples + 1 : rows]),
        samples == 0 and rows == 1,
    )


def _flat(sizes: tuple[int, ...], whole: tuple[int, ...], index: Index, axes: list[int]) -> Tensor:
    """The length of the first of the axes does not matter, so a vocabulary may be padded."""
    flat = torch.zeros(1, dtype=torch.int64, device="cpu")
    for axis in axes:
        own = index[axis]
        flat = (
            flat[:, None] * whole[axis] + (torch.arange(sizes[axis], device="cpu") if own is None else own)
        ).flatten()
    return flat


@cache
def _signs(name: str, count: int) -> Tensor:
    """From a hash, so that no release of a library changes them, and no generator of the user's advances."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_256(name.encode()).digest(count // 8), np.uint8))
    return torch.from_numpy(1 - 2 * bits.astype(np.float32))
