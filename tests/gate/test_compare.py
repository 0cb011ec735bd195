"""The comparators fail what is wrong and pass what is legal."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.bounds import Bounded
from conformance.compare import Mismatch, assert_identical, assert_saving, assert_statistics, assert_within
from conformance.differentiate import differentiate
from conformance.run.settings import Settings
from conformance.run.subject import Subject, copy_with_layout
from conformance.strategies import LAYOUTS, SPECIALS, Fill, fills, float_dtypes, sizes

BF16 = torch.bfloat16
seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def truncated(values):
    return (values.view(torch.int32) & -65536).view(torch.float32).to(BF16)


def accumulated_in_bf16(a, b):
    total = torch.zeros(len(a), b.shape[1], dtype=BF16)
    for start in range(0, len(b), 8):
        total += a[:, start : start + 8] @ b[start : start + 8]
    return total


def judge_product(multiply):
    a, b = Fill(1).make([1024, 256], BF16), Fill(2).make([256, 16], BF16)
    oracle, actual = a.double() @ b.double(), multiply(a, b)
    assert_within("y", actual, oracle, (Bounded.exact(a) @ Bounded.exact(b)).rounded(BF16, 2), BF16)
    assert_statistics("y", actual, oracle, a @ b)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda a, b: truncated(a.float() @ b.float()),
        lambda a, b: (1.003 * (a.float() @ b.float())).to(BF16),
        lambda a, b: a[:, :-1] @ b[:-1],
        accumulated_in_bf16,
    ],
    ids=["truncating cast", "scale error", "dropped term", "bf16 accumulator"],
)
def test_subtle_faults_fail(multiply):
    with pytest.raises(Mismatch):
        judge_product(multiply)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda a, b: a.flip(1) @ b.flip(0),
        lambda a, b: (a[:, :100].float() @ b[:100].float() + a[:, 100:].float() @ b[100:].float()).to(BF16),
        lambda a, b: (a.double() @ b.double()).to(BF16),
    ],
    ids=["reversed", "split", "exact"],
)
def test_other_orders_of_summation_pass(multiply):
    judge_product(multiply)


@seeded
@given(float_dtypes(), sizes(40), sizes(130, 1), fills(specials=SPECIALS, scales=(1.0, 1e-3, 300.0)))
def test_the_bound_of_a_chain_holds_for_its_fp32_evaluation(dtype, rows, width, fill):
    x, w = fill.make([rows, width], dtype), Fill(3).make([width, 5], dtype)

    def chain(x, w, store):
        return store(F.silu(store(x * (x.square().mean(-1, True) + 1e-5).rsqrt()) @ w))

    exact = Bounded.exact(x)
    normed = (exact * ((exact * exact).mean(-1, True) + 1e-5).rsqrt()).rounded(dtype)
    bound = (normed @ Bounded.exact(w)).through(F.silu, curvature=0.5).rounded(dtype)
    actual = chain(x.float(), w.float(), lambda y: y.to(dtype).float()).to(dtype)
    assert_within("y", actual, chain(x.double(), w.double(), lambda y: y), bound, dtype, inf_as_nan=True)


@pytest.mark.parametrize(
    ("actual", "exact"),
    [(math.nan, 1), (math.inf, 1), (1, math.nan), (1, math.inf), (-math.inf, math.inf), (math.inf, math.nan)],
)
def test_nan_and_inf_must_be_in_their_places(actual, exact):
    oracle = torch.tensor([2.0, exact], dtype=torch.float64)
    with pytest.raises(Mismatch, match=r"out of place.*at \[1\]"):
        assert_within("y", torch.tensor([2.0, actual], dtype=BF16), oracle, Bounded.exact(oracle).rounded(BF16), BF16)


def test_a_mismatch_names_the_worst_element_and_its_bound():
    oracle = torch.ones(2, 3, dtype=torch.float64)
    actual = torch.tensor([[1, 1.25, 1], [1, 1, 1.5]], dtype=BF16)
    with pytest.raises(Mismatch, match=r"at \[1, 2\], is 1.5 for 1.0; error 0.5 exceeds its bound 0.00391"):
        assert_within("y", actual, oracle, Bounded.exact(oracle).rounded(BF16), BF16)


@pytest.mark.parametrize("actual", [torch.tensor([-0.0]), torch.zeros(1, dtype=BF16), torch.zeros(1, 1), None])
def test_identical_means_bits_dtype_and_shape(actual):
    with pytest.raises(Mismatch):
        assert_identical("y", actual, torch.zeros(1))


def test_a_missing_saving_fails_only_our_own_implementation():
    assert_saving(Subject(Settings(impl="theirs")), "experts", "bytes", baseline=10, measured=10)
    with pytest.raises(Mismatch, match="bytes: 10 against 10"):
        assert_saving(Subject(Settings()), "experts", "bytes", baseline=10, measured=10)


@seeded
@given(st.lists(sizes(5), max_size=3), st.sampled_from(LAYOUTS))
def test_layouts_change_no_value_and_survive_a_copy(shape, layout):
    view = Fill(layout=layout).make(shape, BF16)
    copy = copy_with_layout(view, "cpu")
    assert_identical("copy", copy, Fill().make(shape, BF16))
    assert (copy.stride(), copy.storage_offset()) == (view.stride(), view.storage_offset())


def test_an_operator_that_writes_to_its_input_or_gradient_fails():
    def scribbles(x):
        x.data.mul_(2)
        return x + 0

    def scribbles_in_backward(x):
        y = x + 0
        y.register_hook(lambda grad: grad.mul_(2))
        return y

    for operator, victim in ((scribbles, "x"), (scribbles_in_backward, "the upstream gradient")):
        with pytest.raises(Mismatch, match=f"memory of {victim}"):
            differentiate(operator, {"x": torch.ones(3)}, torch.ones(3))
