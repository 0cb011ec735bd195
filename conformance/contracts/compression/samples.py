"""Tensors for the codec."""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from conformance.strategies import LAYOUTS, SPECIALS, Fill, float_dtypes, lay_out, seeds, sizes

KINDS = ("normal", "noise", "constant", "sparse", "widened", "nearly_widened", "drifting", "few_patterns", "outlier")
INTEGER = {2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Sample:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    kind: str = "normal"
    layout: str = "contiguous"
    seed: int = 0
    specials: tuple[str, ...] = ()

    def make(self):
        values = self._values().view(self.shape)
        if self.layout == "broadcast":
            return values[:1].expand(self.shape) if self.shape else values
        return lay_out(values.view(INTEGER[values.itemsize]), self.layout).view(self.dtype)

    def _values(self):
        count, generator = math.prod(self.shape), torch.Generator().manual_seed(self.seed)
        normal = Fill(self.seed, specials=self.specials).make([count], self.dtype)
        integer = INTEGER[self.dtype.itemsize]
        noise = torch.randint(-(2**31), 2**31, [count], generator=generator).to(integer)
        # One value that no sample of the tensor is likely to see.
        lone = torch.arange(count) == torch.randint(max(count, 1), (), generator=generator)
        widened = normal.bfloat16().to(self.dtype).view(integer)
        patterns = {
            "normal": lambda: normal,
            "noise": lambda: noise,
            "constant": lambda: noise[:1].repeat(count),
            "sparse": lambda: normal.relu(),
            "widened": lambda: widened,
            "nearly_widened": lambda: widened | lone,
            "drifting": lambda: (normal * torch.logspace(-4, 4, count)).to(self.dtype),
            "few_patterns": lambda: noise[noise.long() % (1 + self.seed % 300) % max(count, 1)],
            "outlier": lambda: noise * lone,
        }
        return patterns[self.kind]().view(self.dtype)


AWKWARD = [
    Sample(()),
    Sample((1,), layout="every_other"),
    Sample((3, 0, 2), torch.float32),
    Sample((32768,), torch.float16, "noise"),
    Sample((65537,), kind="outlier", seed=1),
    Sample((257, 512), torch.float32, "nearly_widened", "transposed"),
    Sample((131073,), kind="drifting", layout="offset"),
]
# Both sides of a vector, of a sample that is the whole tensor, and of a block with a short vector after it.
EDGES = [
    Sample((width + extra,), dtype, kind, seed=width)
    for width, kind in ((64, "sparse"), (128, "outlier"), (256, "widened"), (1024, "few_patterns"), (65600, "normal"))
    for extra, dtype in ((-1, torch.float32), (0, torch.float16), (1, torch.bfloat16), (1, torch.float32))
]


def samples(largest):
    shapes = st.one_of(
        st.tuples(sizes(largest)),
        st.tuples(sizes(math.isqrt(largest)), sizes(math.isqrt(largest))),
        st.lists(st.integers(0, 4), max_size=6).map(tuple),
    )
    specials = st.lists(st.sampled_from(SPECIALS), max_size=3).map(tuple)
    layouts = st.sampled_from([*LAYOUTS, "broadcast"])
    return st.builds(Sample, shapes, float_dtypes(), st.sampled_from(KINDS), layouts, seeds(), specials)
