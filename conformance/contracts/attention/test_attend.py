"""The output of `attend` and every gradient, against the formula in fp64."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import mindspeed_ref
from conformance.compare import Mismatch, assert_identical, assert_share, assert_statistics, assert_within
from conformance.contract import contract
from conformance.contracts.attention.cases import INPUTS, KINDS, PACKED, Call, calls
from conformance.differentiate import differentiate
from conformance.strategies import LAYOUTS, Fill
from conformance.tolerances import BIAS_STANDARD_ERRORS, STATISTICAL_ROWS
from mindspeed_npu.backends import portable_only
from mindspeed_npu.backends.attention import portable

IN_FP32 = [replace(call, dtype=torch.float32) for call in KINDS.values()]


@contract(
    "attention",
    "attend",
    portable="npu",
    examples=45,
    cases=calls(),
    always=[*IN_FP32, *(replace(PACKED, fill=Fill(layout=layout)) for layout in LAYOUTS), Call(1, 1, 1, 1, 1)],
)
def test_results_are_within_their_bounds(subject, case):
    case.judge(case.run(subject))


def long(queries, **terms):
    return Call(queries, 1, 1, 1, 4, dtype=torch.float32, **terms)


@contract("attention", "attend", depth="default")
@pytest.mark.parametrize(
    "case",
    [
        # The vendor's compressed mask is 2048 wide, and one call takes 1024 sequences.
        pytest.param(long(40, earlier=2060, window=(2070, 0)), id="window"),
        pytest.param(long(520, starts=((3, 515),)), id="documents"),
        pytest.param(replace(long(72, starts=(tuple(range(2, 72, 2)),) * 29), samples=29), id="many documents"),
        pytest.param(Call(5, 1, 1, 2, 776), id="wide heads"),
        pytest.param(Call(5, 1, 3, 86, 4), id="many heads"),
        pytest.param(long(2100, starts=((30,),)), id="long document", marks=pytest.mark.depth("deep")),
    ],
)
def test_large_sizes_are_within_their_bounds(subject, case):
    case.judge(case.run(subject))


# Its keys' gradients are a few steps of fp16, so a rounding for each tile shows.
SUBNORMAL = Call(40, 2, 1, 1, 4, None, torch.float16, causal=False, starts=((), (1,)), fill=Fill(scale=2**-6))


@contract("attention", cases=calls(), always=[*IN_FP32, SUBNORMAL], examples=15)
def test_the_portable_kernel_may_take_its_queries_a_few_at_a_time(subject, case):
    with portable_only(), mock.patch.object(portable, "_QUERIES_PER_MASK", 6):
        case.judge(case.run(subject))


@contract("attention", "attend")
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.depth("default"))])
@pytest.mark.parametrize("starts", [None, ((40,), (), (3, 90), (64,))], ids=["whole", "packed"])
def test_many_rows_are_as_accurate_as_the_formula(subject, dtype, starts):
    case = Call(STATISTICAL_ROWS // 8, 4, 2, 2, 24, 16, dtype, starts=starts, fill=Fill(subject.seed % 2**16))
    results, plain = case.run(subject), differentiate(case.bind(mindspeed_ref), case.inputs(), case.upstream())
    for name, exact in case.oracle().items():
        assert_statistics(name, results[name], exact, plain[name])


def weights_of(subject, case, **more):
    """[B, N, S, K]. With equal scores and one-hot values, the output is the weights themselves."""
    query, key, _ = (subject.place(torch.zeros_like(each)) for each in case.inputs().values())
    value = subject.place(torch.eye(case.keys, dtype=case.dtype)[:, None, None].expand(key.shape).contiguous())
    return case.bind(subject.impl, subject.device, **more)(query, key, value).cpu().permute(1, 2, 0, 3)


@contract("attention", "attend", portable="npu", examples=30, cases=calls(), always=list(KINDS.values()))
def test_a_query_sees_exactly_its_keys(subject, case):
    case = replace(case, width=case.keys, value_width=None)
    assert_identical("which weights are not zero", weights_of(subject, case) != 0, case.visible())


@contract("attention", "attend", portable="npu")
@pytest.mark.parametrize("kind", ["causal", "packed-window"])
def test_backward_drops_the_weights_that_forward_dropped(subject, kind):
    case, rate = replace(KINDS[kind], width=21, groups=8, dtype=torch.float32), 0.25
    torch.manual_seed(subject.seed)
    kept, again = (weights_of(subject, case, dropout=rate) != 0 for _ in range(2))
    count = case.visible().sum().item()
    spread = (rate * (1 - rate) / count) ** 0.5
    assert_share("the share dropped: error", abs(1 - kept.sum().item() / count - rate), BIAS_STANDARD_ERRORS * spread)
    if torch.equal(kept, again):
        raise Mismatch("a second call drops the same weights")
    torch.manual_seed(subject.seed)
    results = case.run(subject, dropout=rate)
    for name, bound in case.bounds(kept.double() / (1 - rate)).items():
        assert_within(name, results[name], bound.value, bound, case.dtype)


@contract("attention", "attend", portable="npu")
@pytest.mark.parametrize("kind", ["causal", "packed"])
def test_a_nan_shows_in_its_own_head_and_in_no_other(subject, kind):
    """Loss scaling needs it to show. Within a head, kernels differ in whether a hidden weight times NaN is NaN."""
    case = replace(KINDS[kind], heads_per_group=1)
    for spoiled in (*INPUTS, "upstream"):
        tensors = {**case.inputs(), "upstream": case.upstream()}
        tensors[spoiled][10, 1, 0, 3] = torch.nan
        upstream = tensors.pop("upstream")
        results = differentiate(case.bind(subject.impl), tensors, upstream, subject.device)
        for name in ("query.grad", "key.grad", *(["output"] if spoiled in INPUTS else [])):
            found = results[name].isnan().any(3).any(0)
            assert_identical(f"heads of {name} with NaN from {spoiled}", found, torch.tensor([[0, 0], [1, 0]]).bool())


@contract("attention", "attend", portable="npu")
def test_a_query_that_sees_nothing_stays_finite(subject):
    """As padding does. One NaN would spoil every weight gradient."""
    case, mask = Call(), torch.zeros(2, 1, 21, 21, dtype=torch.bool)
    mask[1, :, 15:] = True

    def operator(**inputs):
        return subject.impl.attend(**inputs, mask=subject.place(mask))

    for name, result in differentiate(operator, case.inputs(), case.upstream(), subject.device).items():
        assert result.isfinite().all(), name


@contract("attention", "attend")
@pytest.mark.parametrize("case", [Call(0), Call(0, earlier=3), Call(samples=0)], ids=["tokens", "queries", "samples"])
def test_without_queries_the_gradients_are_zero(subject, case):
    results = case.run(subject)
    for name, exact in case.oracle().items():
        assert_identical(name, results[name], exact.to(case.dtype))
