"""`Fingerprinter`'s sums in one pass over host memory, which torch's operators take five times as long for."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conformance.recording.frames import BUCKETS, PROJECTIONS
from conformance.recording.signs import LANES, PERIOD, Geometry, row_signs
from mindspeed_npu.backends.compiling import compiled
from mindspeed_npu.backends.cpu_floats import Array, Floats, array_of, read
from mindspeed_npu.backends.tracing import Code, Memory, Span, compiled_inline
from mindspeed_npu.backends.vectors import Value

Integers = NDArray[np.int64]

# Vectors summed side by side, so that no addition waits for the one before.
_CHAINS = 4
# Elements by which reading runs ahead.
_AHEAD = 1024


def fingerprint(values: Tensor, where: Geometry, start: int | None) -> Tensor:
    """Without a `start` for this rank's own rows, the first half is 0. Strided rows are read in place."""
    columns, signs, positions = _arrays(where.signs, where.positions)
    if values.is_neg() or values.shape[-1:] != columns.shape or values.dim() < 2:
        values = values.resolve_neg().reshape(-1, len(columns))
    if values.dim() == 2 and values.stride(1) > 1 and values.T.is_contiguous():
        memory, offsets = _lanes_of_transposed(array_of(values.T), columns), None
    elif values.is_contiguous() or values.stride(-1) != 1:
        memory = array_of(values.contiguous()).ravel()
        offsets = np.arange(0, len(memory), len(columns))
    else:
        offsets, end = _offsets(values.shape, values.stride())
        memory = array_of(values.as_strided((end,), (1,)))
    sums, own = np.zeros((2, PROJECTIONS + 1, BUCKETS), np.float32), -1 if start is None else start
    count = values.numel() // len(columns)
    _sum(memory, offsets, count, columns, signs, positions, where.inner, where.is_one_row, own, sums)
    return torch.from_numpy(sums)


@lru_cache(4096)
def _arrays(columns: Tensor, positions: Tensor) -> tuple[Floats, Floats, Integers]:
    return columns.numpy(), row_signs().numpy(), positions.numpy()


@lru_cache(64)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Integers, int]:
    """Of each row, and of the end of the last."""
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(shape[:-1], strides, strict=False):
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return offsets, int(offsets[-1]) + shape[-1]


@compiled
def _sum(
    memory: Array,
    offsets: Integers | None,
    count: int,
    columns: Floats,
    signs: Floats,
    positions: Integers,
    inner: int,
    is_one_row: bool,
    start: int,
    sums: Floats,
) -> None:
    """Without `offsets`, `memory` holds the rows' lanes already."""
    # For each half and bucket, the lanes' projections and then their squares.
    buckets, lanes = np.zeros((2, BUCKETS, 2, LANES), np.float32), np.zeros((2, LANES), np.float32)
    row = 0
    for first in range(0, len(positions), inner):
        for _ in range(count // len(positions)):
            for index in range(first, first + inner):
                if offsets is None:
                    for lane in range(LANES):
                        lanes[0, lane] = memory[lane * count + row]
                    lanes[1, 0] = memory[LANES * count + row]
                else:
                    _read_row(memory, offsets[row], len(columns), columns, lanes)
                if start >= 0:
                    _add_row(lanes, signs, (start + row) % PERIOD, 0, buckets)
                _add_row(lanes, signs, positions[index] % PERIOD, BUCKETS, buckets)
                row += 1
    if is_one_row:
        for lane in range(LANES):
            sums[1, lane % PROJECTIONS, lane // PROJECTIONS] = buckets[1, 0, 0, lane]
            sums[1, PROJECTIONS, : LANES // PROJECTIONS] += buckets[1, 0, 1, lane] * PROJECTIONS / LANES
    for half in range(start < 0, 2 - is_one_row):
        for bucket in range(BUCKETS):
            for lane in range(LANES):
                sums[half, lane % PROJECTIONS, bucket] += buckets[half, bucket, 0, lane]
                sums[half, PROJECTIONS, bucket] += buckets[half, bucket, 1, lane]


@compiled
def _lanes_of_transposed(stored: Array, columns: Floats) -> Array:
    """For each lane, and then for the squares, the sums of all rows."""
    count = stored.shape[1]
    lanes = np.zeros((LANES + 1) * count, np.float32)
    for column in range(len(columns)):
        _add_column(stored, column, count, columns[column], lanes)
    return lanes


@compiled_inline
def _read_row(code: Code, memory: Memory, offset: Value, width: Value, columns: Memory, lanes: Memory) -> None:
    row, block = memory + offset, _CHAINS * LANES
    chains = [(code.total(), code.total()) for _ in range(_CHAINS)]

    def add(chain: int, at: Span, start: Value) -> None:
        values = read(row + start, at)
        chains[chain][0].value += values * (columns + start)[at]
        chains[chain][1].value += values * values

    for index in code.range(width // block):
        row.prefetch(Span(index * block + _AHEAD, lanes=block))
        for chain in range(_CHAINS):
            add(chain, Span(chain * LANES), index * block)
    done = width // block * block
    for at in code.spans(width - done):
        add(0, at, done)
    for kind, (first, *others) in enumerate(zip(*chains, strict=True)):
        lanes[Span(kind * LANES)] = sum((each.value for each in others), first.value)


@compiled_inline
def _add_row(code: Code, lanes: Memory, signs: Memory, index: Value, first: Value, buckets: Memory) -> None:
    bucket = buckets + ((index & BUCKETS - 1) + first) * (2 * LANES)
    bucket[Span(0)] += lanes[Span(0)] * signs[Span(index * LANES)]
    bucket[Span(LANES)] += lanes[Span(LANES)]


@compiled_inline
def _add_column(code: Code, stored: Memory, column: Value, count: Value, sign: Value, lanes: Memory) -> None:
    source, lane, squares = stored + column * count, lanes + (column & LANES - 1) * count, lanes + count * LANES
    for at in code.spans(count):
        (source + _AHEAD).prefetch(at)
        values = read(source, at)
        lane[at] += values * sign
        squares[at] += values * values
