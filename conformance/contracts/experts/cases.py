"""Calls of `grouped_mlp`, described in a line."""

from dataclasses import dataclass, field
from functools import partial

import torch
from hypothesis import strategies as st

import mindspeed_ref
from conformance.bounds.grouped_mlp import grouped_mlp_bounds
from conformance.compare import assert_within
from conformance.differentiate import differentiate, differentiate_exactly, poisoned_memory, unchanged
from conformance.strategies import FLOAT_DTYPES, Fill, fills, float_dtypes, lay_out, sizes

GATED = ("swiglu", "geglu")
ACTIVATIONS = (*GATED, "gelu", "squared_relu")
INPUTS = ("tokens", "w1", "w2", "probs")


@dataclass(frozen=True)
class Routing:
    """`experts` experts with `each` rows, except those that `others` lists as (position, rows)."""

    experts: int
    each: int
    others: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, *counts):
        return cls(len(counts), 0, tuple(enumerate(counts)))

    @property
    def counts(self):
        others = {position % self.experts: rows for position, rows in self.others}
        return [others.get(expert, self.each) for expert in range(self.experts)]


@dataclass(frozen=True)
class Call:
    routing: Routing
    hidden: int = 16
    inner: int = 24
    dtype: torch.dtype = torch.bfloat16
    activation: str = "swiglu"
    probs_dtype: torch.dtype | None = torch.float32
    recompute: bool = False
    frozen: tuple[str, ...] = ()
    counts_on_device: bool = False
    counts_layout: str = "contiguous"
    # By the name of an input, or "upstream". The others get plain random values.
    fills: dict[str, Fill] = field(default_factory=dict)

    @property
    def rows(self):
        return sum(self.routing.counts)

    @property
    def projected(self):
        return self.inner * (2 if self.activation in GATED else 1)

    def _make(self, name, shape, dtype, fan_in=1):
        salt = (*INPUTS, "upstream").index(name)
        return self.fills.get(name, Fill()).make(shape, dtype, salt=salt, gain=max(fan_in, 1) ** -0.5)

    def inputs(self):
        experts = self.routing.experts
        return {
            "tokens": self._make("tokens", [self.rows, self.hidden], self.dtype),
            "w1": self._make("w1", [experts, self.hidden, self.projected], self.dtype, self.hidden),
            "w2": self._make("w2", [experts, self.inner, self.hidden], self.dtype, self.inner),
            "probs": self.probs_dtype and self._make("probs", [self.rows], self.probs_dtype, 4),
        }

    def upstream(self):
        return self._make("upstream", [self.rows, self.hidden], self.dtype)

    def counts(self):
        return lay_out(torch.tensor(self.routing.counts), self.counts_layout)

    def bind(self, package, counts=None):
        """`package.grouped_mlp` as a function of the four inputs."""
        counts = self.counts() if counts is None else counts
        return partial(
            package.grouped_mlp, tokens_per_expert=counts, activation=self.activation, recompute=self.recompute
        )

    def run(self, subject, inputs=None, upstream=None):
        """The output and gradients of the implementation under test."""
        counts = subject.place(self.counts()) if self.counts_on_device else self.counts()
        inputs, upstream = inputs or self.inputs(), self.upstream() if upstream is None else upstream
        with poisoned_memory(), unchanged({"tokens_per_expert": counts}):
            return differentiate(self.bind(subject.impl, counts), inputs, upstream, subject.device, frozen=self.frozen)

    def oracle(self, inputs, upstream):
        return differentiate_exactly(self.bind(mindspeed_ref), inputs, upstream, frozen=self.frozen)

    def judge(self, results, inputs, upstream, *, inf_as_nan=False):
        """Holds every result to the oracle, within the bound."""
        bounds = grouped_mlp_bounds(inputs, self.routing.counts, self.activation, upstream)
        for name, exact in self.oracle(inputs, upstream).items():
            assert_within(name, results[name], exact, bounds[name], self.dtype_of(name), inf_as_nan=inf_as_nan)

    def dtype_of(self, result):
        return self.probs_dtype if result == "probs.grad" else self.dtype


def routings(most_rows=130, most_experts=70):
    """A few experts with any counts, or many alike with a few idle or swamped."""
    exceptions = st.lists(st.tuples(st.integers(0, most_experts), sizes(most_rows)), max_size=4).map(tuple)
    return st.one_of(
        st.lists(sizes(most_rows), min_size=1, max_size=5).map(lambda counts: Routing.of(*counts)),
        st.builds(Routing, sizes(most_experts, 1), st.integers(0, 5), exceptions),
    )


def calls(*, specials=(), scales=(1.0,), widest=66, activations=ACTIVATIONS, routing=None):
    return st.builds(
        Call,
        routing=routings() if routing is None else routing,
        hidden=sizes(widest, 1),
        inner=sizes(widest, 1),
        dtype=float_dtypes(),
        activation=st.sampled_from(activations),
        probs_dtype=st.sampled_from([torch.float32, None, *FLOAT_DTYPES[:2]]),
        recompute=st.booleans(),
        frozen=st.one_of(st.just(()), st.lists(st.sampled_from(INPUTS), unique=True).map(tuple)),
        counts_on_device=st.booleans(),
        counts_layout=st.sampled_from(["contiguous", "every_other"]),
        fills=st.dictionaries(st.sampled_from([*INPUTS, "upstream"]), fills(specials=specials, scales=scales)),
    )
