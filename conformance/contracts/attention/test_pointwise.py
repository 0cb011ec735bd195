"""`rotate` and `swiglu`, and their gradients, against the formulas in fp64."""

from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import mindspeed_ref
from conformance.bounds.attention import rotate_bounds, swiglu_bounds
from conformance.compare import assert_statistics, assert_within
from conformance.contract import contract
from conformance.differentiate import differentiate, differentiate_exactly
from conformance.strategies import FINITE_SPECIALS, LAYOUTS, SPECIALS, Fill, fills, float_dtypes, sizes
from conformance.tolerances import STATISTICAL_ROWS


@dataclass(frozen=True)
class Rotation:
    # Tokens, samples and heads.
    shape: tuple[int, int, int] = (5, 2, 3)
    pairs: int = 4
    # Features that do not turn.
    rest: int = 0
    dtype: torch.dtype = torch.bfloat16
    interleaved: bool = False
    by_sample: bool = False
    scale: float = 1.0
    fill: Fill = field(default_factory=Fill)

    def tensors(self):
        x, upstream = (self.fill.make((*self.shape, 2 * self.pairs + self.rest), self.dtype, salt=n) for n in (0, 1))
        shape = (self.shape[0], self.shape[1] if self.by_sample else 1, 1, self.pairs)
        # As at the end of a long sequence, where 16 bits cannot hold an angle.
        angles = Fill(self.fill.seed, 3e4, self.fill.layout).make(shape, torch.float32, salt=2)
        return {"x": x, "angles": angles}, upstream

    def bind(self, package):
        return partial(package.rotate, interleaved=self.interleaved, scale=self.scale)

    def bounds(self, inputs, upstream):
        return rotate_bounds(*inputs.values(), self.interleaved, self.scale, upstream)


@dataclass(frozen=True)
class Gating:
    leading: tuple[int, ...] = (5, 2)
    width: int = 9
    dtype: torch.dtype = torch.bfloat16
    fill: Fill = field(default_factory=Fill)

    def tensors(self):
        x, upstream = (self.fill.make((*self.leading, n * self.width), self.dtype, salt=n) for n in (2, 1))
        return {"x": x}, upstream

    def bind(self, package):
        return package.swiglu

    def bounds(self, inputs, upstream):
        return swiglu_bounds(inputs["x"], upstream)


def results_of(subject, case):
    tensors = case.tensors()
    results = differentiate(case.bind(subject.impl), *tensors, subject.device, frozen=["angles"])
    return results, differentiate_exactly(case.bind(mindspeed_ref), *tensors, frozen=["angles"])


def judge(subject, case):
    (results, oracle), bounds = results_of(subject, case), case.bounds(*case.tensors())
    for name, exact in oracle.items():
        assert_within(name, results[name], exact, bounds[name], case.dtype, inf_as_nan=True)


def judge_statistics(subject, case):
    results, oracle = results_of(subject, case)
    plain = differentiate(case.bind(mindspeed_ref), *case.tensors(), frozen=["angles"])
    for name, exact in oracle.items():
        assert_statistics(name, results[name], exact, plain[name])


@contract(
    "attention",
    "rotate",
    portable="npu",
    examples=45,
    cases=st.builds(
        Rotation,
        st.tuples(sizes(20), st.integers(1, 3), st.integers(1, 3)),
        sizes(40),
        st.sampled_from([0, 0, 1, 8]),
        float_dtypes(),
        st.booleans(),
        st.booleans(),
        st.sampled_from([1.0, 0.8, 1.37]),
        fills(specials=SPECIALS),
    ),
    always=[
        *(Rotation(interleaved=way, scale=scale, rest=3) for way in (False, True) for scale in (1.0, 0.8, 1.37)),
        *(Rotation(by_sample=True, dtype=torch.float32, fill=Fill(layout=layout)) for layout in LAYOUTS),
    ],
)
def test_rotations_are_within_their_bounds(subject, case):
    judge(subject, case)


@contract(
    "attention",
    "swiglu",
    portable=True,
    examples=45,
    cases=st.builds(
        Gating,
        st.lists(sizes(6), max_size=3).map(tuple),
        sizes(130),
        float_dtypes(),
        fills(specials=(*FINITE_SPECIALS, "nan"), scales=(1.0, 8.0, 2**-6)),
    ),
    always=[*(Gating(dtype=torch.float32, fill=Fill(layout=layout)) for layout in LAYOUTS), Gating((0, 2)), Gating(())],
)
def test_swiglu_is_within_its_bounds(subject, case):
    judge(subject, case)


@contract("attention", "rotate", portable="npu")
@pytest.mark.parametrize("scale", [1.0, 1.37])
def test_many_rotations_are_as_accurate_as_the_formula(subject, scale):
    judge_statistics(subject, Rotation((STATISTICAL_ROWS, 1, 1), 32, scale=scale, fill=Fill(subject.seed % 2**16)))


@contract("attention", "swiglu", portable=True)
def test_many_rows_of_swiglu_are_as_accurate_as_the_formula(subject):
    judge_statistics(subject, Gating((STATISTICAL_ROWS,), 72, fill=Fill(subject.seed % 2**16)))
