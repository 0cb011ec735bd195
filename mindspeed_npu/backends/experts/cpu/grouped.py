"""Grouped bf16 matmuls in one compiled call, for CPUs with AVX-512's bf16 dot product.

An expert with few rows takes about as long to fetch from memory as to multiply, and a library does one after the
other. Here the next weights are fetched during the arithmetic on these, no row is padded, and no call is paid for.
Each element is one fp32 sum in the order of the depth, whatever the tile, the thread or the other experts.

`runs` is int64 [runs, 3]: an expert, the first of its rows, and their count. No expert has two runs in one call.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindspeed_npu.backends.compiling import compiled, target_has
from mindspeed_npu.backends.cpu_floats import Array, array_of, values_of
from mindspeed_npu.backends.experts.cpu.tiles import (
    PACE_BITS,
    PANEL,
    STRIP_BYTES,
    TILE_ROWS,
    multiply_tile,
    pack_columns,
    pack_rows,
)
from mindspeed_npu.backends.threads import in_parts
from mindspeed_npu.backends.tracing import LANES

# The most rows in a run. A weight gradient's panels are as deep as that, and should stay in the second-level cache.
LONGEST_RUN = 2048
# Panels are packed a block at a time: for a few rows the block fits the first-level cache, and for many the second.
_BLOCK_WORDS, _BLOCK_WORDS_PER_ROW = 67_000, 1_100
# Matrices up to this size are fetched whole and in order, one expert ahead. Larger ones would leave the cache again.
_WHOLE_BYTES = 1 << 18
# Moving a matrix costs about as much as multiplying this many rows by it.
_ROWS_PER_MOVE = 16
# numba would compile a callee again for each literal or unsigned argument.
_int: Any = np.int64


def takes(dtype: torch.dtype) -> bool:
    """Where the CPU has AMX, the library's matmuls are several times as fast as any on vectors."""
    return dtype == torch.bfloat16 and target_has("avx512bf16") and not target_has("amx-bf16")


def matmul(x: Tensor, weight: Tensor, runs: Array, out: Tensor) -> None:
    """Writes the rows of `out` that are in a run."""
    (_, depth, width), transposed = weight.shape, not weight.is_contiguous()
    words = values_of(torch.nn.functional.pad(x, (0, 1)) if depth % 2 else x).reshape(-1).view(np.uint32)
    matrices = values_of(weight.mT if transposed else weight)
    _spread(_matmul, runs, depth, width, words, matrices, transposed, array_of(out).reshape(-1))


def wgrad(x: Tensor, grad: Tensor, runs: Array, out: Tensor) -> None:
    """Replaces the runs' matrices in a bf16 `out`, and adds to those in an fp32 one."""
    _spread(_wgrad, runs, x.shape[1], grad.shape[1], values_of(x), values_of(grad), array_of(out).reshape(-1))


def _spread(kernel: Callable[..., None], runs: Array, height: int, width: int, *operands: object) -> None:
    """Work is counted in rows times panels of the matrices [height, width], so that skewed experts share out evenly."""
    work = (int(runs[:, 2].sum()) + _ROWS_PER_MOVE * len(runs)) * -(-width // PANEL)
    item_bytes = height * PANEL // _ROWS_PER_MOVE
    in_parts(lambda part: kernel(runs, height, width, part.start, part.stop, *operands), work, item_bytes)


@compiled
def _matmul(
    runs: Array, depth: int, width: int, start: int, stop: int, x: Array, weight: Array, transposed: bool, out: Array
) -> None:
    size, pairs, matrix_bytes = _panel_size(depth), (depth + 1) // 2, 2 * depth * width
    panels, done = _aligned_words(max(_BLOCK_WORDS, size)), _int(0)
    for run in range(len(runs)):
        expert, row, rows = runs[run, 0], runs[run, 1], runs[run, 2]
        first, last, done = _share(done, rows, width, start, stop)
        own, following = _addresses(runs, run, weight.ctypes.data, matrix_bytes)
        block = max(min(rows * _BLOCK_WORDS_PER_ROW, _BLOCK_WORDS) // size, 1) * PANEL
        for column in range(first, last, block):
            columns = min(block, last - column)
            if transposed:
                pack_columns(weight, (expert * width + column) * depth, depth, columns, panels, size)
            else:
                pack_rows(weight, expert * depth * width + column, width, depth, columns, panels, size)
            left, target = (row * pairs, pairs, _int(1)), (row * width + column, width, rows, columns)
            if matrix_bytes <= _WHOLE_BYTES:
                matrix, ahead = following, column
            else:
                matrix, ahead = (own, column + block) if column + block < width else (following, 0)
            # For each panel of this block: as many consecutive bytes as it has, or the strips of a later one.
            if transposed or matrix_bytes <= _WHOLE_BYTES:
                wanted = matrix + 2 * depth * ahead, depth * STRIP_BYTES, _int(STRIP_BYTES), depth
            else:
                wanted = matrix + 2 * ahead, _int(STRIP_BYTES), 2 * width, depth
            _multiply(x, left, panels, size, pairs, out, target, wanted)


@compiled
def _wgrad(runs: Array, height: int, width: int, start: int, stop: int, x: Array, grad: Array, out: Array) -> None:
    largest, done, matrix_bytes = _int(0), _int(0), height * width * out.itemsize
    for run in range(len(runs)):
        largest = max(largest, _panel_size(runs[run, 2]))
    bands, panels = _aligned_words(-(-height // PANEL) * largest), _aligned_words(max(_BLOCK_WORDS, largest))
    for run in range(len(runs)):
        expert, row, rows = runs[run, 0], runs[run, 1], runs[run, 2]
        first, last, done = _share(done, rows, width, start, stop)
        if first >= last:
            continue
        size, pairs = _panel_size(rows), (rows + 1) // 2
        _, following = _addresses(runs, run, out.ctypes.data, matrix_bytes)
        # Packed in the same way, a panel of x's columns is a band of the left operand's rows.
        pack_rows(x, row * height, height, rows, height, bands, size)
        block = max(_BLOCK_WORDS // size, 1) * PANEL
        for column in range(first, last, block):
            columns = min(block, last - column)
            pack_rows(grad, row * width + column, width, rows, columns, panels, size)
            for top in range(0, height, PANEL):
                left = top // PANEL * size, _int(1), _int(PANEL)
                target = (expert * height + top) * width + column, width, min(PANEL, height - top), columns
                strips = PANEL * PANEL * out.itemsize // STRIP_BYTES if matrix_bytes <= _WHOLE_BYTES else 0
                wanted = following, strips * STRIP_BYTES, _int(STRIP_BYTES), strips
                _multiply(bands, left, panels, size, pairs, out, target, wanted)
                following += strips * STRIP_BYTES * columns // PANEL


@compiled
def _multiply(
    words: Array,
    left: tuple[int, int, int],
    panels: Array,
    size: int,
    pairs: int,
    out: Array,
    target: tuple[int, int, int, int],
    wanted: tuple[int, int, int, int],
) -> None:
    """Covers a block of the result with tiles, and spreads over them the fetching of `strips` for each panel.

    Positions and steps are in elements of their array. Those of `wanted` are in bytes, and need not be valid.
    """
    (left_start, row_step, pair_step), (out_start, stride, rows, columns) = left, target
    address, panel_spacing, spacing, strips = wanted
    steps = max(-(-rows // TILE_ROWS) * pairs, 1)
    position, pace = 0, min((strips << PACE_BITS) // steps, 1 << PACE_BITS)
    while rows:
        # A last tile of one or two rows would have too few sums to hide their latency.
        height = TILE_ROWS - 2 if TILE_ROWS < rows <= TILE_ROWS + 2 else min(rows, TILE_ROWS)
        for panel in range(-(-columns // PANEL)):
            tile = out_start + panel * PANEL, stride, height, columns - panel * PANEL
            fetch = address + panel * panel_spacing, spacing, position, pace
            multiply_tile(words, (left_start, row_step, pair_step), panels, panel * size, pairs, out, tile, fetch)
        position += pace * pairs
        rows, left_start, out_start = rows - height, left_start + height * row_step, out_start + height * stride


@compiled
def _share(done: int, rows: int, width: int, start: int, stop: int) -> tuple[int, int, int]:
    """The columns of a run's panels that begin within the work `start:stop`, and the work done after the run."""
    cost = rows + _ROWS_PER_MOVE
    first, last = -((done - start) // cost), -((done - stop) // cost)
    return max(first, 0) * PANEL, min(last * PANEL, width), done + cost * -(-width // PANEL)


@compiled
def _addresses(runs: Array, run: int, base: int, matrix_bytes: int) -> tuple[int, int]:
    """Of this run's matrix and of the next one's."""
    own, following = runs[run, 0], runs[min(run + 1, len(runs) - 1), 0]
    return _int(base) + own * matrix_bytes, _int(base) + following * matrix_bytes


@compiled
def _panel_size(depth: int) -> int:
    """In words. One row more keeps panels from falling into the same sets of the cache."""
    return (-(-depth // (2 * LANES)) * LANES + 1) * PANEL


@compiled
def _aligned_words(count: int) -> Array:
    room = np.empty(count + LANES, np.uint32)
    return room[-(_int(room.ctypes.data) // 4) % LANES :]
