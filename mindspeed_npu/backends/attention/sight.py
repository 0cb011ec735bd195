"""Which keys a query sees, in the terms that kernels can use without a dense mask."""

from typing import NamedTuple

import torch
from torch import Tensor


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

    def hidden(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """All of it as one mask, [B or 1, N or 1, S, K]."""
        places = torch.arange(keys, dtype=torch.int32, device=device)
        own = torch.arange(keys - queries, keys, dtype=torch.int32, device=device)[:, None]
        hidden = torch.zeros(1, 1, queries, keys, dtype=torch.bool, device=device)
        if self.before is not None:
            hidden |= places < own - self.before
        if self.after is not None:
            hidden |= places > own + self.after
        if self.documents is not None:
            runs = self._is_last().roll(1, 1).cumsum(1, dtype=torch.int32)
            if device.type != "cpu":
                # From pageable memory the copy would wait for the device.
                runs = runs.pin_memory().to(device, non_blocking=True)
            hidden = hidden | (runs[:, None, :, None] != runs[:, None, None, :])
        return hidden if self.mask is None else hidden | self.mask

    def _is_last(self) -> Tensor:
        assert self.documents is not None
        is_last = self.documents != self.documents.roll(-1, 1)
        is_last[:, -1] = True
        return is_last
