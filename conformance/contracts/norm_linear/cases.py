"""The cases of `norm_linear`, and how a result is judged against them."""

import functools
from dataclasses import dataclass, field, replace

import torch
from hypothesis import strategies as st

import mindspeed_ref
from conformance.bounds.norm_linear import norm_linear_bounds
from conformance.compare import assert_within
from conformance.differentiate import differentiate, differentiate_exactly
from conformance.strategies import FINITE_SPECIALS, LAYOUTS, Fill, fills, float_dtypes, lay_out, sizes

FEATURE = "norm-linear"
INPUTS = ("x", "norm_weight", "norm_bias", "weight", "bias")


@dataclass(frozen=True)
class Case:
    """A whole problem, before it is cut among ranks. `fill` has x's scale and layout, and `specials_in`'s specials."""

    leading: tuple[int, ...] = (3,)
    width: int = 8
    out: int = 5
    dtype: torch.dtype = torch.bfloat16
    norm: str = "rms"
    eps: float = 1e-5
    zero_centered_gamma: bool = False
    absent: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    recompute: bool = False
    fill: Fill = field(default_factory=Fill)
    # In standard deviations of x.
    shift: float = 0.0
    specials_in: str = "x"
    parameter_layout: str = "contiguous"
    upstream_layout: str = "contiguous"

    @property
    def formula(self):
        return {"norm": self.norm, "eps": self.eps, "zero_centered_gamma": self.zero_centered_gamma}

    def operator(self, package, **options):
        return functools.partial(package.norm_linear, **{**self.formula, "recompute": self.recompute, **options})

    def inputs(self):
        x = self._make("x", (*self.leading, self.width), self.fill.scale, "contiguous")
        tensors = {
            "x": lay_out(x + self.shift * self.fill.scale if self.shift else x, self.fill.layout),
            "norm_weight": self._make("norm_weight", [self.width]),
            "norm_bias": self._make("norm_bias", [self.width]),
            "weight": self._make("weight", [self.out, self.width], max(self.width, 1) ** -0.5),
            "bias": self._make("bias", [self.out]),
        }
        return {**tensors, **dict.fromkeys(self.absent)}

    def upstream(self):
        return self._make("upstream", (*self.leading, self.out), layout=self.upstream_layout)

    def _make(self, name, shape, scale=1.0, layout=None):
        specials = self.fill.specials if name == self.specials_in else ()
        fill = replace(self.fill, scale=scale, layout=layout or self.parameter_layout, specials=specials)
        return fill.make(shape, self.dtype, salt=(*INPUTS, "upstream").index(name))

    def run(self, package, device="cpu", **options):
        operator = self.operator(package, **options)
        return differentiate(operator, self.inputs(), self.upstream(), device, frozen=self.frozen)

    def oracle(self, upstream=None):
        upstream = self.upstream() if upstream is None else upstream
        return differentiate_exactly(self.operator(mindspeed_ref), self.inputs(), upstream, frozen=self.frozen)

    def bounds(self, ranks=1, inputs=None, upstream=None):
        upstream = self.upstream() if upstream is None else upstream
        return norm_linear_bounds(inputs or self.inputs(), upstream, ranks=ranks, **self.formula)

    def judge(self, results, ranks=1, exact_sums=(), upstream=None):
        """Holds the whole problem's results to their bounds. Those named in `exact_sums` were added up in fp64."""
        bounds = self.bounds(ranks, upstream=upstream)
        # Equal formulas disagree on whether an infinity stays one, but a NaN always stays a NaN.
        inf_as_nan = bool({"inf", "negative_inf"} & set(self.fill.specials))
        for name, exact in self.oracle(upstream).items():
            dtype = torch.float64 if name in exact_sums else self.dtype
            assert_within(name, results[name], exact, bounds[name], dtype, inf_as_nan=inf_as_nan)


def subsets(names):
    return st.sets(st.sampled_from(names)).map(lambda chosen: tuple(name for name in names if name in chosen))


def leading_axes():
    several = st.lists(st.integers(0, 5), min_size=2, max_size=3).map(tuple)
    return st.one_of(st.tuples(sizes(130)), several, st.just(()))


def cases(specials=FINITE_SPECIALS, **overrides):
    parts = {
        "leading": leading_axes(),
        "width": sizes(260, smallest=1),
        "out": sizes(70),
        "dtype": float_dtypes(),
        "norm": st.sampled_from(["rms", "layer"]),
        "eps": st.sampled_from([1e-5, 1e-6, 1e-12, 0.25]),
        "zero_centered_gamma": st.booleans(),
        "absent": subsets(("norm_bias", "bias")),
        "frozen": st.one_of(st.just(()), subsets(INPUTS)),
        "recompute": st.booleans(),
        # At the second scale eps matters, and at the third the squares overflow fp16.
        "fill": fills(specials=specials, scales=(1.0, 1e-3, 300.0)),
        "shift": st.sampled_from([0.0, 2.0]),
        "specials_in": st.sampled_from([*INPUTS, "upstream"]),
        "parameter_layout": st.sampled_from(LAYOUTS),
        "upstream_layout": st.sampled_from(LAYOUTS),
    }
    return st.builds(Case, **{**parts, **overrides})


def with_each_norm(*chosen):
    """Each case as the usual RMSNorm, which has no bias, and as a LayerNorm."""
    return [
        variant
        for case in chosen
        for variant in (replace(case, absent=("norm_bias", *case.absent)), replace(case, norm="layer"))
    ]
