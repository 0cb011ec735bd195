"""`norm_linear` on one rank: the output and every gradient."""

from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

import mindspeed_ref
from conformance.compare import assert_identical, assert_statistics, assert_within
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, INPUTS, Case, cases, with_each_norm
from conformance.differentiate import differentiate, differentiate_exactly, poisoned_memory
from conformance.strategies import LAYOUTS, SPECIALS, Fill, seeds, sizes
from conformance.tolerances import INTEGER_SUM_SLACK, STATISTICAL_ROWS

F16, F32 = torch.float16, torch.float32

AWKWARD = [
    *with_each_norm(
        Case(leading=(0, 2)),
        Case(out=0),
        Case(leading=(), width=1),
        Case(leading=(67, 2), width=131, out=33, dtype=F32),
        *(Case(leading=(64 + step,), width=16 + step) for step in (-1, 0, 1)),
        Case(zero_centered_gamma=True, absent=("bias",), recompute=True),
        Case(eps=0.25, recompute=True),
        Case(fill=Fill(scale=1e-3), dtype=F32, eps=1e-6),
        Case(fill=Fill(scale=0.0)),
        Case(fill=Fill(scale=300.0), dtype=F16),
        Case(fill=Fill(scale=1e12), dtype=F32),
    ),
    Case(zero_centered_gamma=True),
    Case(norm="layer", absent=("norm_bias",)),
    # Here the bias is nearly all of the output.
    Case(leading=(), width=7, dtype=F32, eps=0.25, absent=("norm_bias",), fill=Fill(scale=1e-3)),
    # Here a variance taken as E[x^2] - E[x]^2 loses most of its digits.
    Case(norm="layer", leading=(16,), shift=1000.0, dtype=F32),
    *(
        Case(leading=(3, 2), norm="layer", fill=Fill(layout=layout), parameter_layout=layout, upstream_layout=layout)
        for layout in LAYOUTS[1:]
    ),
]


@contract(FEATURE, "norm_linear", portable=True, cases=cases(), always=AWKWARD, examples=75)
def test_the_output_and_every_gradient(subject, case):
    with poisoned_memory():
        results = case.run(subject.impl, subject.device)
    case.judge(results)


@contract(
    FEATURE,
    "norm_linear",
    portable=True,
    cases=cases(SPECIALS, width=sizes(40, smallest=1)),
    always=with_each_norm(
        *(Case(fill=Fill(specials=("nan",)), specials_in=name) for name in (*INPUTS, "upstream")),
        *(Case(fill=Fill(specials=("inf",)), specials_in=name, dtype=F16) for name in ("x", "weight", "upstream")),
    ),
    examples=45,
)
def test_special_values_spread_as_in_the_formula(subject, case):
    case.judge(case.run(subject.impl, subject.device))


@contract(FEATURE, "norm_linear")
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_the_defaults_are_the_references(subject, norm):
    case = Case(norm=norm, dtype=F32, fill=Fill(scale=1e-3), absent=("bias",))
    named = {} if norm == "rms" else {"norm": norm}

    def operator(x, norm_weight, norm_bias, weight, bias):
        return subject.impl.norm_linear(x, norm_weight, norm_bias, weight, **named)

    case.judge(differentiate(operator, case.inputs(), case.upstream(), subject.device))


@contract(FEATURE, "norm_linear", portable=True)
@pytest.mark.parametrize("value", [300.0, -65504.0])
def test_an_fp16_row_whose_squares_overflow(subject, value):
    case = Case(dtype=F16, absent=("norm_bias",))
    inputs = case.inputs()
    inputs["x"][1] = value
    exact = differentiate_exactly(case.operator(mindspeed_ref), inputs, case.upstream())
    bounds = case.bounds(inputs=inputs)
    for name, result in differentiate(case.operator(subject.impl), inputs, case.upstream(), subject.device).items():
        assert_within(name, result, exact[name], bounds[name], F16)


@contract(FEATURE, "norm_linear", portable=True)
@pytest.mark.parametrize(
    "case",
    with_each_norm(
        Case(leading=(3,), width=8201, out=3, dtype=F32),
        Case(leading=(4099, 2), width=5, out=3, dtype=F32),
        Case(leading=(3,), width=5, out=4099, dtype=F32),
    ),
    ids=lambda case: f"{case.norm}-{case.leading[0]}x{case.width}x{case.out}",
)
def test_long_reductions(subject, case):
    case.judge(case.run(subject.impl, subject.device))


@contract(
    FEATURE,
    "norm_linear",
    cases=st.tuples(sizes(70, 1), sizes(600, 1), sizes(70, 1), st.sampled_from([torch.bfloat16, F16]), seeds()),
    always=[(2, 8201, 3, torch.bfloat16, 0), (4099, 3, 2, torch.bfloat16, 0)],
    examples=20,
)
def test_sums_of_small_integers_are_exact(subject, case):
    """Rows of ones and minus ones are their own RMSNorm, so a single lost term shows in a sum of any length."""
    rows, width, out, dtype, seed = case
    generator = torch.Generator().manual_seed(seed)

    def integers(largest, *shape):
        signs = torch.randint(2, shape, generator=generator) * 2 - 1
        return (signs * torch.randint(1, largest + 1, shape, generator=generator)).to(dtype)

    inputs = {
        "x": integers(1, rows, width),
        "norm_weight": integers(3, width),
        "norm_bias": None,
        "weight": integers(3, out, width),
    }
    upstream = integers(3, rows, out)
    results = differentiate(Case(eps=1e-12).operator(subject.impl), inputs, upstream, subject.device)
    exact = differentiate_exactly(Case(eps=0.0).operator(mindspeed_ref), inputs, upstream)
    for name in ("output", "weight.grad"):
        # Rounding keeps order, so a legal sum ends between these two.
        least, most = ((exact[name] + slack).to(dtype) for slack in (-INTEGER_SUM_SLACK, INTEGER_SUM_SLACK))
        nearest_legal = exact[name] if results[name] is None else results[name].clamp(least, most)
        assert_identical(name, results[name], nearest_legal)


LARGE = Case(leading=(STATISTICAL_ROWS + 7,), width=264, out=136)


@contract(FEATURE, "norm_linear", portable=True)
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(replace(LARGE, absent=("norm_bias",)), id="rms"),
        pytest.param(replace(LARGE, norm="layer", shift=0.5, zero_centered_gamma=True), id="layer"),
        pytest.param(replace(LARGE, dtype=F16, absent=("norm_bias",), zero_centered_gamma=True), id="rms-fp16"),
        pytest.param(replace(LARGE, dtype=F16, norm="layer"), id="layer-fp16", marks=pytest.mark.depth("default")),
        pytest.param(replace(LARGE, width=4104, norm="layer"), id="wide", marks=pytest.mark.depth("deep")),
    ],
)
def test_many_rows_are_as_accurate_and_unbiased_as_the_reference(subject, case):
    """In fp32 the order of a sum decides its RMS error, so there the elementwise bound is the judge."""
    case = replace(case, fill=Fill(seed=subject.seed % 2**16))
    results, reference = case.run(subject.impl, subject.device), case.run(mindspeed_ref)
    for name, exact in case.oracle().items():
        assert_statistics(name, results[name], exact, reference[name])
