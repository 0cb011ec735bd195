"""Where each token's copies lie once they are sorted by expert.

A token has K slots, and each slot gets a row, so that no size depends on the routing and the host need not wait for
it. An expert's rows are in the order of their tokens. Slots without an expert get the last rows, the spare ones. Those
hold zeros, and count among the last expert's, since the vendor's grouped matmul must be given an expert for every row.

Shapes: T tokens, K slots a token, M = T * K rows, E experts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """`choices` is expert numbers [T, K], or a bool map [T, E]. If it is `full`, every slot has an expert."""

    choices: Tensor
    experts: int
    top_k: int
    full: bool = False

    @property
    def is_map(self) -> bool:
        return self.choices.dtype == torch.bool


@dataclass(frozen=True)
class Permutation:
    # int32 [T, K]: each slot's row.
    places: Tensor
    # int64 [E]: each expert's rows.
    counts: Tensor
    # int32 [1]: the rows that are not spare. None if the routing is full.
    routed: Tensor | None
    # What a sort may have found on its way: each row's token [M], and in a map each slot's column [T, K].
    sources: Tensor | None = None
    columns: Tensor | None = None

    def zero_spare_(self, rows: Tensor) -> Tensor:
        """For contiguous `rows`, [M] or [M, any]."""
        if self.routed is not None:
            is_spare = torch.arange(len(rows), dtype=torch.int32, device=rows.device) >= self.routed
            rows.view(len(rows), -1).masked_fill_(is_spare[:, None], 0)
        return rows
