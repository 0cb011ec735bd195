"""The order of the compiled matmul's work: blocks, tiles and what is fetched meanwhile. None of it changes a value.

The kernels run as plain Python here, around recorders in place of the inner loops.
"""

from dataclasses import dataclass, field
from types import FunctionType
from unittest import mock

import numpy as np
import pytest
import torch

from mindspeed_npu.backends.experts.cpu import grouped
from mindspeed_npu.backends.experts.cpu.tiles import PACE_BITS, PANEL, STRIP_BYTES

EXPERTS = (0, 2, 3)


@dataclass
class Block:
    """Addresses are those of strips."""

    columns: int
    packed: set
    fetched: set = field(default_factory=set)
    heights: list = field(default_factory=list)


def strips(start, nbytes):
    return set(range(start, start + nbytes, STRIP_BYTES))


def blocks_of(kernel, rows, height, width, *operands):
    blocks = []

    def pack_rows(source, start, stride, depth, columns, *_):
        starts = [source.ctypes.data + 2 * (start + row * stride) for row in range(depth)]
        blocks.append(Block(columns, {strip for row in starts for strip in strips(row, 2 * columns)}))

    def pack_columns(source, start, depth, columns, *_):
        blocks.append(Block(columns, strips(source.ctypes.data + 2 * start, 2 * depth * columns)))

    def multiply_tile(left, layout, panels, panel_start, pairs, out, tile, fetch):
        address, spacing, position, pace = fetch
        blocks[-1].fetched.update((address + (position + np.arange(pairs) * pace >> PACE_BITS) * spacing).tolist())
        blocks[-1].heights += [] if panel_start else [tile[2]]

    names = vars(grouped) | {each.__name__: each for each in (pack_rows, pack_columns, multiply_tile)}
    names |= {
        name: FunctionType(each.py_func.__code__, names) for name, each in names.items() if hasattr(each, "py_func")
    }
    runs = np.array([(expert, index * rows, rows) for index, expert in enumerate(EXPERTS)])
    names[kernel](runs, height, width, 0, 10**9, *operands)
    return [block for block in blocks if block.heights]


def matmul_blocks(rows, depth, width, transposed=False):
    weight = np.empty((4, depth * width), np.uint16)
    return blocks_of("_matmul", rows, depth, width, None, weight, transposed, None), weight


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "width"), [(12, 64, 128), (24, 512, 256), (48, 128, 1024)])
def test_a_small_matrix_is_fetched_whole_while_the_expert_before_it_is_multiplied(rows, depth, width, transposed):
    blocks, weight = matmul_blocks(rows, depth, width, transposed)
    each = len(blocks) // len(EXPERTS)
    for index, following in enumerate([*EXPERTS[1:], EXPERTS[-1]]):
        fetched = set().union(*(block.fetched for block in blocks[index * each :][:each]))
        assert fetched == strips(weight[following].ctypes.data, weight[0].nbytes)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "width", "panels"), [(12, 320, 1), (48, 384, 3), (96, 512, 4)])
def test_a_large_matrix_is_fetched_a_block_ahead_and_more_rows_get_larger_blocks(rows, width, panels, transposed):
    blocks, _ = matmul_blocks(rows, 512, width, transposed)
    assert {block.columns for block in blocks} == {panels * PANEL}
    assert [block.fetched for block in blocks[:-1]] == [block.packed for block in blocks[1:]]


def test_too_few_rows_fetch_one_strip_with_each_pair_and_leave_the_rest():
    blocks, weight = matmul_blocks(1, 64, PANEL)
    assert blocks[0].fetched == strips(weight[EXPERTS[1]].ctypes.data, 32 * STRIP_BYTES)


@pytest.mark.parametrize(
    ("dtype", "height", "is_small"), [(np.uint16, 128, True), (np.float32, 256, True), (np.float32, 320, False)]
)
def test_a_weight_gradient_fetches_the_next_result_unless_that_would_leave_the_cache_again(dtype, height, is_small):
    operand, out = np.empty(0, np.uint16), np.empty((4, height * 256), dtype)
    first, *_ = blocks_of("_wgrad", 64, height, 256, operand, operand, out)
    assert first.fetched == strips(out[EXPERTS[1]].ctypes.data, out[0].nbytes if is_small else 1)


@pytest.mark.parametrize(("rows", "panels"), [(512, [4, 1]), (1024, [2, 2, 1]), (2048, [1] * 5)])
def test_a_weight_gradients_blocks_shrink_as_its_rows_grow(rows, panels):
    operand = np.empty(0, np.uint16)
    blocks = blocks_of("_wgrad", rows, 1, 5 * PANEL, operand, operand, operand)
    assert [block.columns // PANEL for block in blocks] == len(EXPERTS) * panels


def test_tiles_are_as_few_as_can_be_and_a_last_one_has_at_least_three_rows():
    expected = {1: [1], 6: [6], 7: [4, 3], 8: [4, 4], 9: [6, 3], 12: [6, 6], 14: [6, 4, 4]}
    assert {rows: matmul_blocks(rows, 2, 1)[0][0].heights for rows in expected} == expected


def test_threads_share_skewed_experts_by_rows_and_panels():
    runs, width = np.array([(0, 0, 1008), (1, 1008, 16), (2, 1024, 0)]), 7 * PANEL + 1
    with mock.patch.object(grouped, "in_parts") as in_parts:
        grouped._spread(None, runs, 48, width)
    _, work, item_bytes = in_parts.call_args.args
    assert (work, item_bytes) == (8 * (1024 + 32 + 16), 192)
    share = grouped._share.py_func
    assert share(0, 1008, width, 0, work // 2) == (0, 5 * PANEL, 8 * 1024)
    assert share(0, 1008, width, work // 2, work) == (5 * PANEL, width, 8 * 1024)


def test_panels_start_on_cache_lines_and_an_odd_number_of_rows_apart():
    rooms = [grouped._aligned_words.py_func(count) for count in range(1, 100)]
    assert all(room.ctypes.data % 64 == 0 and len(room) >= count for count, room in enumerate(rooms, 1))
    assert [grouped._panel_size.py_func(depth) / PANEL for depth in (0, 1, 32, 33)] == [1, 17, 17, 33]


@pytest.mark.parametrize("features", [(), ("avx512bf16",), ("avx512bf16", "amx-bf16"), ("amx-bf16",)], ids=str)
def test_only_bf16_on_a_cpu_with_the_dot_product_and_no_amx_is_compiled(monkeypatch, features):
    monkeypatch.setattr(grouped, "target_has", features.__contains__)
    taken = [dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if grouped.takes(dtype)]
    assert taken == [torch.bfloat16] * (features == ("avx512bf16",))
