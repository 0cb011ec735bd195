"""Which rows belong to which expert."""

from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor


class Groups:
    """A snapshot of the rows of each expert, in the forms that kernels ask for, each made at most once."""

    def __init__(self, tokens_per_expert: Tensor) -> None:
        self.experts = len(tokens_per_expert)
        self._ends: Tensor | None = None
        if tokens_per_expert.is_cpu:
            self.counts = tokens_per_expert.tolist()
        else:
            self._ends = tokens_per_expert.cumsum(0)

    @cached_property
    def counts(self) -> list[int]:
        """The counts on the host. Waits for the device if they came from there."""
        assert self._ends is not None
        return [end - start for start, end in pairwise([0, *self._ends.tolist()])]

    def ends(self, device: torch.device) -> Tensor:
        """The running totals, int64 [E], on an accelerator. Never waits for it."""
        if self._ends is None:
            # A copy from pageable memory would drain the stream first.
            pinned = torch.tensor(list(accumulate(self.counts)), device="cpu").pin_memory()
            self._ends = pinned.to(device, non_blocking=True)
        return self._ends
