"""Which rows belong to which expert."""

from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor


class Groups:
    """A snapshot of the rows of each expert, in the forms that kernels ask for, each made at most once."""

    def __init__(self, tokens_per_expert: Tensor) -> None:
        self.experts = len(tokens_per_expert)
        self._totals: dict[torch.dtype, Tensor] = {}
        if tokens_per_expert.is_cpu:
            self.counts = tokens_per_expert.tolist()
        else:
            # The A2 and A3 would add up int64 on their slow AI CPU.
            self._totals[torch.int32] = tokens_per_expert.cumsum(0, dtype=torch.int32)

    @cached_property
    def counts(self) -> list[int]:
        """The counts on the host. Waits for the device if they came from there."""
        return [end - start for start, end in pairwise([0, *self._totals[torch.int32].tolist()])]

    def ends(self, device: torch.device) -> Tensor:
        """The running totals, int64 [E], on an accelerator. Never waits for it."""
        return self._totals_in(torch.int64, device)

    def offsets(self, device: torch.device) -> Tensor:
        """The same in int32."""
        return self._totals_in(torch.int32, device)

    def _totals_in(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if dtype not in self._totals:
            if (totals := next(iter(self._totals.values()), None)) is None:
                totals = torch.tensor(list(accumulate(self.counts)), dtype=dtype, device="cpu")
                # A copy from pageable memory would drain the stream first.
                totals = totals.pin_memory() if device.type in ("cuda", "npu") else totals
            self._totals[dtype] = totals.to(device, dtype, non_blocking=True)
        return self._totals[dtype]
