"""Choices that change speed or size and no value, each against its definition. Equal results cannot judge them."""

import logging
import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_npu.backends import KernelUse, dispatch, experts, norm
from mindspeed_npu.backends.codec.tables import SymbolTable, spread_sample
from mindspeed_npu.backends.experts import Groups
from mindspeed_npu.backends.experts.cpu import grouped, library
from mindspeed_npu.backends.experts.cpu.library import batch_capacity
from mindspeed_npu.fp8 import Fp8DenseFactory, Fp8GroupedFactory, Recipe
from mindspeed_npu.master_weights.pieces import pieces

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@seeded
@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(1, 3), st.integers(0, 3), st.integers(0, 12))
def test_the_batch_capacity_is_the_smallest_of_least_cost(counts, row, move, call):
    def cost(capacity):
        alone = sum(count * row + call for count in counts if count > capacity)
        is_padded = any(count != capacity for count in counts)
        return alone + (call + len(counts) * capacity * (row + move * is_padded) if capacity else 0)

    assert batch_capacity(counts, row, move, call) == min(sorted({0, *counts}), key=cost)


@seeded
@given(st.integers(1, 400), st.integers(1, 40))
def test_a_sample_takes_the_widest_spacing_that_shares_no_factor_with_the_length(count, size):
    spacing = max(step for step in range(1, max(count // size, 1) + 1) if math.gcd(step, count) == 1)
    for dtype in (torch.float16, torch.float32):
        sample = spread_sample(torch.arange(count, dtype=dtype), size)
        assert sample.tolist() == list(range(0, count, spacing))


def test_a_table_has_worsened_two_points_beyond_its_first_share():
    table = SymbolTable()
    assert [table.has_worsened(share) for share in (0.5, 0.4, 0.519, 0.521, 0.5)] == [False] * 3 + [True, False]
    table.refresh()
    assert [table.has_worsened(share) for share in (0.9, 0.91, 0.93)] == [False, False, True]


@pytest.mark.parametrize(("reason", "count"), [("it is made up", 1), (None, 0)])
def test_a_reason_for_the_portable_kernel_is_logged_once(caplog, reason, count):
    with caplog.at_level(logging.INFO, "mindspeed_npu"):
        for _ in range(2):
            dispatch._record(KernelUse("policy.kernel", "portable", reason))
    assert [f"{reason}" in message and "policy.kernel" in message for message in caplog.messages] == [True] * count


@pytest.mark.parametrize(
    ("count", "among", "expected"),
    [
        (0, 0, 0),
        (2**17 - 1, 0, 1),
        (2**17, 0, 2),
        (2**20, 0, 8),
        (2**27, 0, 8),
        (2**27 + 1, 0, 9),
        (2**20, 2**22, 2),
        (2**20, 2**23, 1),
    ],
)
def test_a_tensor_is_cut_in_eight_unless_pieces_would_be_too_small_too_large_or_needless(count, among, expected):
    sizes = [span.stop - span.start for span in pieces(count, among)]
    assert len(sizes) == expected
    assert all(size - sizes[-1] < 64 * expected for size in sizes)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_cpu_matmul_reads_a_weight_of_either_layout_where_it_lies(transposed):
    x, weight = torch.ones(2, 4, dtype=torch.bfloat16), torch.ones(1, 4, 4, dtype=torch.bfloat16)
    with mock.patch.object(grouped, "_spread") as spread:
        grouped.matmul(x, weight.mT if transposed else weight, None, torch.empty_like(x))
    assert weight.data_ptr() in [value.ctypes.data for value in spread.call_args.args if hasattr(value, "ctypes")]


@pytest.mark.filterwarnings("error:An output with one or more elements was resized")
def test_the_simulated_8_bit_matmuls_allocate_their_results_once():
    recipe, x = Recipe("e4m3", "tensorwise"), torch.ones(3, 4)
    assert Fp8DenseFactory(recipe)().forward(x, torch.ones(5, 4)).shape == (3, 5)
    assert Fp8GroupedFactory(recipe)(torch.tensor([1, 2])).forward(x, torch.ones(2, 4, 5)).shape == (3, 5)


@pytest.mark.parametrize(("counts", "copies"), [([2, 2], 0), ([1, 3], 4)])
def test_experts_that_fill_their_batch_are_not_copied(counts, copies):
    x, groups = torch.ones(4, 5), Groups(torch.tensor(counts))
    with torch.profiler.profile() as profile:
        library.wgrad(x, library.matmul(x, x.new_ones(2, 5, 7), groups), groups)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["aten::bmm"], calls.get("aten::index_select", 0)) == (2, copies)


@pytest.mark.parametrize("supported", [(), ("bf16",), ("fp16",)], ids=str)
@pytest.mark.parametrize("has_library", [False, True])
def test_a_16_bit_type_that_the_library_lacks_is_widened(monkeypatch, supported, has_library):
    answers = {f"_is_mkldnn_{name}_supported": mock.Mock(return_value=name in supported) for name in ("bf16", "fp16")}
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_library)
    monkeypatch.setattr(library, "_library_multiplies", library._library_multiplies.__wrapped__)
    for name, dtype in {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}.items():
        x = torch.ones(2, 2, dtype=dtype)
        with mock.patch.multiple(torch.ops.mkldnn, **answers), mock.patch.object(torch, "mm", wraps=torch.mm) as mm:
            assert library.matmul(x, x[None], Groups(torch.tensor([2]))).tolist() == [[2, 2], [2, 2]]
        expected = dtype if has_library and name in supported else torch.float32
        assert [call.args[0].dtype for call in mm.call_args_list] == [expected]


ROWS, GAIN = torch.ones(3, 10, dtype=torch.bfloat16), torch.ones(10, dtype=torch.bfloat16)


@pytest.mark.parametrize("portable", [False, True])
def test_each_backend_gives_a_norms_statistics_as_wide_columns(portable):
    with dispatch.portable_only() if portable else nullcontext():
        _, *statistics = norm.forward(ROWS, GAIN, None, True, 1, False)
        assert norm.backward(ROWS, ROWS, GAIN, *statistics, False, False)[2] is None
    assert [(each.shape, each.dtype) for each in statistics] == 2 * [((3, 1), torch.float32)]


@pytest.mark.parametrize("portable", [False, True])
def test_a_closed_unit_passes_nothing_on_and_no_other_activation_has_one(portable):
    hidden, grad = torch.full((1, 1), -200.0, dtype=torch.bfloat16), torch.full((1, 1), torch.nan).bfloat16()
    with dispatch.portable_only() if portable else nullcontext():
        closed, merely_small = (
            experts.activate_backward(grad, hidden, None, name) for name in ("squared_relu", "gelu")
        )
    assert (closed[0].item(), merely_small[0].isnan().item(), closed[1]) == (0, True, None)
