"""Strategies that bring the awkward cases unasked.

A case describes its tensors and does not hold them, so it prints in a line, shrinks well and travels to other ranks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import Tensor

from conformance.run.subject import whole_storage

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LAYOUTS = ("contiguous", "transposed", "offset", "padded_rows", "every_other", "column_major")
FINITE_SPECIALS = ("zero", "negative_zero", "subnormal", "smallest_normal")
SPECIALS = (*FINITE_SPECIALS, "largest", "nan", "inf", "negative_inf")


def float_dtypes() -> st.SearchStrategy[torch.dtype]:
    return st.sampled_from(FLOAT_DTYPES)


def seeds() -> st.SearchStrategy[int]:
    return st.integers(0, 2**16)


def edges(widest: int) -> list[int]:
    """The sizes on and beside each power of two from 4 to `widest`, where tiles and vectors end."""
    return [2**power + step for power in range(2, widest.bit_length()) for step in (-1, 0, 1)]


def sizes(largest: int, smallest: int = 0) -> st.SearchStrategy[int]:
    """Tiny sizes, edges, and any other."""
    return st.one_of(
        st.integers(smallest, min(smallest + 3, largest)),
        st.sampled_from(sorted({size for size in edges(2 * largest) if smallest <= size < largest} | {largest})),
        st.integers(smallest, largest),
    )


@dataclass(frozen=True)
class Fill:
    """How to make a tensor of any shape: normal values times `scale`, with `specials` at random places."""

    seed: int = 0
    scale: float = 1.0
    layout: str = "contiguous"
    specials: tuple[str, ...] = ()

    def make(self, shape: Sequence[int], dtype: torch.dtype, *, salt: int = 0, gain: float = 1.0) -> Tensor:
        """A tensor on the host. Different values of `salt` give independent values, even after shrinking."""
        generator = torch.Generator().manual_seed(self.seed * 1009 + salt)
        values = (torch.randn(math.prod(shape), generator=generator) * (self.scale * gain)).to(dtype)
        for special in self.specials if values.numel() else ():
            values[torch.randint(values.numel(), (), generator=generator)] = special_value(special, dtype)
        return lay_out(values.view(tuple(shape)), self.layout)


def fills(*, specials: Sequence[str] = (), scales: Sequence[float] = (1.0,)) -> st.SearchStrategy[Fill]:
    chosen = st.lists(st.sampled_from(specials), max_size=3).map(tuple) if specials else st.just(())
    return st.builds(Fill, seeds(), st.sampled_from(scales), st.sampled_from(LAYOUTS), chosen)


def special_value(name: str, dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return {
        "zero": 0.0,
        "negative_zero": -0.0,
        "subnormal": info.smallest_normal / 4,
        "smallest_normal": info.smallest_normal,
        "largest": info.max,
        "nan": math.nan,
        "inf": math.inf,
        "negative_inf": -math.inf,
    }[name]


def lay_out(values: Tensor, layout: str) -> Tensor:
    """The same values in one of `LAYOUTS`. The gaps hold NaN, or -1, so that reading them shows."""
    if layout == "contiguous" or values.dim() == 0:
        return values.contiguous()
    *leading, last = values.shape
    if layout == "transposed":
        view = values.new_empty(values.shape[::-1]).permute(*reversed(range(values.dim())))
    elif layout == "column_major":
        # Each matrix of a stack by itself, as the weights of linear layers lie.
        view = values.new_empty(values.mT.shape).mT if leading else values.clone()
    elif layout == "offset":
        view = values.new_empty(values.numel() + 2)[1:-1].view(values.shape)
    elif layout == "padded_rows":
        view = values.new_empty(*leading, last + 3)[..., :last]
    elif layout == "every_other":
        view = values.new_empty(*leading, 2 * last)[..., ::2]
    else:
        raise ValueError(f"layout must be one of {LAYOUTS}, not {layout!r}")
    whole_storage(view).fill_(math.nan if values.is_floating_point() else -1)
    return view.copy_(values)
