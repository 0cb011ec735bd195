"""Calls of `attend` as plain data, and the strategy that draws them."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from hypothesis import strategies as st

import mindspeed_ref
from conformance.bounds.attention import attend_bounds
from conformance.compare import assert_within
from conformance.differentiate import differentiate, differentiate_exactly
from conformance.strategies import FINITE_SPECIALS, Fill, fills, float_dtypes, sizes

INPUTS = ("query", "key", "value")


def numbered(starts, length):
    """Document numbers. They recur, since only a run of equal numbers is one document."""
    return torch.tensor([[7 - sum(start <= at for start in own) % 2 for at in range(length)] for own in starts])


@dataclass(frozen=True)
class Call:
    queries: int = 21
    samples: int = 2
    groups: int = 2
    heads_per_group: int = 2
    width: int = 8
    # None: as `width`.
    value_width: int | None = None
    dtype: torch.dtype = torch.bfloat16
    # How many more keys there are than queries.
    earlier: int = 0
    causal: bool = True
    window: tuple[int, int] | None = None
    # For each sample, where its documents after the first begin.
    starts: tuple[tuple[int, ...], ...] | None = None
    # Whether a random mask differs by sample, and whether by head.
    mask: tuple[bool, bool] | None = None
    scale: float | None = None
    fill: Fill = field(default_factory=Fill)

    @property
    def keys(self):
        return self.queries + self.earlier

    @property
    def heads(self):
        return self.groups * self.heads_per_group

    def inputs(self):
        shapes = (
            (self.queries, self.samples, self.heads, self.width),
            (self.keys, self.samples, self.groups, self.width),
            (self.keys, self.samples, self.groups, self.value_width or self.width),
        )
        return {name: self.fill.make(shapes[salt], self.dtype, salt=salt) for salt, name in enumerate(INPUTS)}

    def upstream(self):
        shape = (self.queries, self.samples, self.heads, self.value_width or self.width)
        return self.fill.make(shape, self.dtype, salt=3)

    def hidden(self):
        """The random mask. It leaves each query its own place."""
        if self.mask is None:
            return None
        shape = (self.samples ** self.mask[0], self.heads ** self.mask[1], self.queries, self.keys)
        hidden = torch.rand(shape, generator=torch.Generator().manual_seed(self.fill.seed)) < 0.4
        hidden[..., range(self.queries), range(self.earlier, self.keys)] = False
        return hidden

    def visible(self):
        """[B, N, S, K], a query at a time, and so written apart from both packages."""
        visible = torch.zeros(self.samples, self.heads, self.queries, self.keys, dtype=torch.bool)
        before, after = self.window or (self.keys, self.keys)
        for sample, starts in enumerate(self.starts or [()] * self.samples):
            edges = [0, *sorted(starts), self.keys]
            for query, own in enumerate(range(self.earlier, self.keys)):
                while edges[1] <= own:
                    del edges[0]
                end = min(own + 1 + (0 if self.causal else after), edges[1])
                visible[sample, :, query, max(own - before, edges[0]) : end] = True
        return visible if self.mask is None else visible & ~self.hidden()

    def bind(self, package, device="cpu", **more):
        documents, mask = self.starts and numbered(self.starts, self.queries), self.hidden()
        terms = {"causal": self.causal, "window": self.window, "documents": documents, "scale": self.scale}
        return partial(package.attend, **terms, mask=None if mask is None else mask.to(device), **more)

    def run(self, subject, **more):
        operator = self.bind(subject.impl, subject.device, **more)
        return differentiate(operator, self.inputs(), self.upstream(), subject.device)

    def oracle(self):
        return differentiate_exactly(self.bind(mindspeed_ref), self.inputs(), self.upstream())

    def bounds(self, dropout=None):
        scale = self.width**-0.5 if self.scale is None else self.scale
        return attend_bounds(self.inputs(), self.visible(), scale, self.upstream(), dropout)

    def judge(self, results):
        bounds = self.bounds()
        for name, exact in self.oracle().items():
            assert_within(name, results[name], exact, bounds[name], self.dtype)


PACKED = Call(starts=((1, 8, 20), (13,)))
KINDS = {
    "causal": Call(),
    "both-ways": Call(causal=False, earlier=5, groups=1),
    "cached-keys": Call(queries=3, earlier=9),
    "window": Call(window=(4, 0)),
    "causal-window": Call(window=(4, 3), earlier=2),
    "window-ahead": Call(window=(99, 2), causal=False, earlier=3),
    "packed": PACKED,
    "packed-both-ways": replace(PACKED, causal=False),
    "packed-window": replace(PACKED, window=(3, 0)),
    "latent": Call(width=24, value_width=16, heads_per_group=1),
    "packed-latent": replace(PACKED, width=192, value_width=128, scale=0.11),
    "mask": Call(mask=(True, False), causal=False),
    "packed-mask": replace(PACKED, mask=(False, True), window=(9, 0)),
}


@st.composite
def calls(draw):
    queries, samples, width = draw(sizes(40, 1)), draw(st.integers(1, 3)), draw(sizes(40, 1))
    starts = st.lists(st.integers(1, max(queries - 1, 1)), max_size=4, unique=True).map(tuple)
    starts = draw(st.none() | st.tuples(*[starts] * samples))
    return Call(
        queries,
        samples,
        draw(st.integers(1, 3)),
        draw(st.integers(1, 3)),
        width,
        draw(st.none() | sizes(width + 2, 1)),
        draw(float_dtypes()),
        0 if starts else draw(sizes(20)),
        draw(st.booleans()),
        draw(st.none() | st.tuples(sizes(40), sizes(40))),
        starts,
        draw(st.none() | st.none() | st.tuples(st.booleans(), st.booleans())),
        draw(st.sampled_from([None, 0.05, 1.0])),
        draw(fills(specials=FINITE_SPECIALS, scales=(1.0, 3.0, 2**-6))),
    )
