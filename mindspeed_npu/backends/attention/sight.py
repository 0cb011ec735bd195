"""Which keys a query sees, in the terms that kernels can use without a dense mask."""

from typing import NamedTuple

import torch
from torch import Tensor

_ALL = slice(None)


class Sight(NamedTuple):
    """A query sees the keys that all of these allow. The last query's own place is the last key."""

    # How many keys before and after its own place. None is all of them.
    before: int | None = None
    after: int | None = None
    # [B, S] on the host. A run of equal numbers is one document.
    documents: Tensor | None = None
    # [B or 1, N or 1, S, K], true where hidden.
    mask: Tensor | None = None

    def ends(self) -> list[int]:
        """Where each document ends, with the samples laid end to end."""
        return list((self._is_last().flatten().nonzero().flatten() + 1).tolist())

    def reach(self, queries: int, keys: int, rows: slice) -> slice:
        """The keys outside of which these queries see none."""
        own = range(keys - queries, keys)[rows]
        start = 0 if self.before is None else max(own[0] - self.before, 0)
        stop = keys if self.after is None else min(own[-1] + self.after + 1, keys)
        if self.documents is not None:
            runs = self._runs()
            start = max(start, int((runs < runs[:, own[0], None]).sum(1).min()))
            stop = min(stop, int((runs <= runs[:, own[-1], None]).sum(1).max()))
        return slice(start, stop)

    def hidden(
        self, queries: int, keys: int, device: torch.device, rows: slice = _ALL, columns: slice = _ALL
    ) -> Tensor:
        """All of it as one mask, [B or 1, N or 1, S, K], or those rows and columns of that."""
        places = torch.arange(keys, dtype=torch.int32, device=device)[columns]
        own = torch.arange(keys - queries, keys, dtype=torch.int32, device=device)[rows, None]
        hidden = torch.zeros(1, 1, len(own), len(places), dtype=torch.bool, device=device)
        if self.before is not None:
            hidden |= places < own - self.before
        if self.after is not None:
            hidden |= places > own + self.after
        if self.documents is not None:
            # From pageable memory the copy would wait for the device.
            runs = self._runs() if device.type == "cpu" else self._runs().pin_memory().to(device, non_blocking=True)
            hidden = hidden | (runs[:, None, rows, None] != runs[:, None, None, columns])
        return hidden if self.mask is None else hidden | self.mask[:, :, rows, columns]

    def _runs(self) -> Tensor:
        return self._is_last().roll(1, 1).cumsum(1, dtype=torch.int32)

    def _is_last(self) -> Tensor:
        assert self.documents is not None
        is_last = self.documents != self.documents.roll(-1, 1)
        is_last[:, -1] = True
        return is_last
