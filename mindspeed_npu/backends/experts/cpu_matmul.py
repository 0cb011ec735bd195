"""Grouped bf16 matmuls in one compiled call, for CPUs with AVX-512's bf16 dot product.

An expert with few rows takes about as long to fetch from memory as to multiply, and a library does one after the
other. Here the next expert's matrix is fetched during this one's arithmetic, no row is padded, and no call is paid for.
Each element is one fp32 sum in the order of the depth, whatever the tile, the thread or the other experts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled, target_has
from mindspeed_npu.backends.cpu_floats import Array, array_of, values_of
from mindspeed_npu.backends.experts.cpu_tiles import PANEL, TILE_ROWS, multiply_tile, pack_columns, pack_rows
from mindspeed_npu.backends.threads import in_parts
from mindspeed_npu.backends.tracing import LANES, LINE_BYTES

# The most rows in a run. A weight gradient's panels are as deep as that, and should stay in the second-level cache.
LONGEST_RUN = 2048
# Panels are packed a block at a time: for a few rows the block fits the first-level cache, and for many the second.
_BLOCK_WORDS, _BLOCK_WORDS_PER_ROW = 67_000, 1_100
# A larger matrix would leave the cache again before its turn.
_LARGEST_FETCH = 4 << 20
# Moving a matrix costs about as much as multiplying this many rows by it.
_ROWS_PER_MOVE = 16


class Run(NamedTuple):
    """Consecutive rows of one expert. No expert has two runs in one call."""

    expert: int
    start: int
    rows: int


def takes(dtype: torch.dtype) -> bool:
    """Where the CPU has AMX, the library's matmuls are several times as fast as any on vectors."""
    return dtype == torch.bfloat16 and target_has("avx512bf16") and not target_has("amx-bf16")


def matmul(x: Tensor, weight: Tensor, runs: Sequence[Run], out: Tensor) -> None:
    """Writes the rows of `out` that are in a run."""
    (_, depth, width), transposed = weight.shape, not weight.is_contiguous()
    words = values_of(torch.nn.functional.pad(x, (0, 1)) if depth % 2 else x).reshape(-1).view(np.uint32)
    matrices = values_of(weight.mT if transposed else weight)
    _spread(_matmul, runs, depth, width, words, matrices, transposed, array_of(out).reshape(-1))


def wgrad(x: Tensor, grad: Tensor, runs: Sequence[Run], out: Tensor) -> None:
    """Replaces the runs' matrices in a bf16 `out`, and adds to those in an fp32 one."""
    _spread(_wgrad, runs, x.shape[1], grad.shape[1], values_of(x), values_of(grad), array_of(out).reshape(-1))


def _spread(kernel: Callable[..., None], runs: Sequence[Run], height: int, width: int, *operands: object) -> None:
    """Work is counted in rows times panels of the matrices [height, width], so that skewed experts share out evenly."""
    table = np.fromiter((number for run in runs for number in run), np.int64).reshape(-1, 3)
    work = (int(table[:, 2].sum()) + _ROWS_PER_MOVE * len(runs)) * -(-width // PANEL)
    item_bytes = height * PANEL // _ROWS_PER_MOVE
    in_parts(lambda part: kernel(table, height, width, part.start, part.stop, *operands), work, item_bytes)


@compiled
def _matmul(
    runs: Array, depth: int, width: int, start: int, stop: int, x: Array, weight: Array, transposed: bool, out: Array
) -> None:
    size, pairs = _panel_size(depth), (depth + 1) // 2
    panels, done = _aligned_words(max(_BLOCK_WORDS, size)), np.int64(0)
    for run in range(len(runs)):
        expert, row, rows = runs[run, 0], runs[run, 1], runs[run, 2]
        first, last, done = _share(done, rows, width, start, stop)
        wanted, pace = _next_matrix(runs, run, weight.ctypes.data, depth * width * 2, rows, width, pairs)
        block = max(min(rows * _BLOCK_WORDS_PER_ROW, _BLOCK_WORDS) // size, 1) * PANEL
        for column in range(first, last, block):
            columns = min(block, last - column)
            if transposed:
                pack_columns(weight, (expert * width + column) * depth, depth, columns, panels, size)
            else:
                pack_rows(weight, expert * depth * width + column, width, depth, columns, panels, size)
            left, target = (row * pairs, pairs, np.int64(1)), (row * width + column, width, rows, columns)
            wanted = _multiply(x, left, panels, size, pairs, out, target, wanted, pace)


@compiled
def _wgrad(runs: Array, height: int, width: int, start: int, stop: int, x: Array, grad: Array, out: Array) -> None:
    largest, done = np.int64(0), np.int64(0)
    for run in range(len(runs)):
        largest = max(largest, _panel_size(runs[run, 2]))
    bands, panels = _aligned_words(-(-height // PANEL) * largest), _aligned_words(max(_BLOCK_WORDS, largest))
    for run in range(len(runs)):
        expert, row, rows = runs[run, 0], runs[run, 1], runs[run, 2]
        first, last, done = _share(done, rows, width, start, stop)
        if first >= last:
            continue
        size, pairs = _panel_size(rows), (rows + 1) // 2
        wanted, pace = _next_matrix(runs, run, out.ctypes.data, height * width * out.itemsize, height, width, pairs)
        # Packed in the same way, a panel of x's columns is a band of the left operand's rows.
        pack_rows(x, row * height, height, rows, height, bands, size)
        block = max(_BLOCK_WORDS // size, 1) * PANEL
        for column in range(first, last, block):
            columns = min(block, last - column)
            pack_rows(grad, row * width + column, width, rows, columns, panels, size)
            for top in range(0, height, PANEL):
                left = top // PANEL * size, np.int64(1), np.int64(PANEL)
                target = (expert * height + top) * width + column, width, min(PANEL, height - top), columns
                wanted = _multiply(bands, left, panels, size, pairs, out, target, wanted, pace)


@compiled
def _multiply(
    words: Array,
    left: tuple[Any, Any, Any],
    panels: Array,
    size: int,
    pairs: int,
    out: Array,
    target: tuple[int, int, int, int],
    wanted: int,
    pace: int,
) -> int:
    """Covers a block of the result with tiles, and returns the next address to fetch."""
    (left_start, row_step, pair_step), (out_start, stride, rows, columns) = left, target
    while rows:
        # A last tile of one or two rows would have too few sums to hide their latency.
        height = TILE_ROWS - 2 if TILE_ROWS < rows <= TILE_ROWS + 2 else min(rows, TILE_ROWS)
        for panel in range(-(-columns // PANEL)):
            tile = out_start + panel * PANEL, stride, height, columns - panel * PANEL
            multiply_tile(
                words, (left_start, row_step, pair_step), panels, panel * size, pairs, out, tile, wanted, pace
            )
            wanted += pace * pairs
        rows, left_start, out_start = rows - height, left_start + height * row_step, out_start + height * stride
    return wanted


@compiled
def _share(done: int, rows: int, width: int, start: int, stop: int) -> tuple[int, int, int]:
    """The columns of a run's panels that begin within the work `start:stop`, and the work done after the run."""
    cost = rows + _ROWS_PER_MOVE
    first, last = -((done - start) // cost), -((done - stop) // cost)
    return max(first, 0) * PANEL, min(last * PANEL, width), done + cost * -(-width // PANEL)


@compiled
def _next_matrix(runs: Array, run: int, base: int, size: int, height: int, width: int, pairs: int) -> tuple[int, int]:
    """Its address, and the bytes to fetch with each pair of each tile while computing a result [height, width]."""
    if run + 1 == len(runs) or size > _LARGEST_FETCH:
        return np.int64(base), 0
    steps = -(-height // TILE_ROWS) * -(-width // PANEL) * pairs
    return np.int64(base) + runs[run + 1, 0] * size, min(size // max(steps, 1) + 1, 2 * LINE_BYTES)


@compiled
def _panel_size(depth: int) -> int:
    """In words. One row more keeps panels from falling into the same sets of the cache."""
    return (-(-depth // (2 * LANES)) * LANES + 1) * PANEL


@compiled
def _aligned_words(count: int) -> Array:
    room = np.empty(count + LANES, np.uint32)
    return room[-(np.int64(room.ctypes.data) // 4) % LANES :]
