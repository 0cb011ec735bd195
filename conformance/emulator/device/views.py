"""Which bytes of an allocation a tensor covers."""

from __future__ import annotations

import torch
from torch import Tensor


class View:
    """Some elements of a block. `host` is a CPU tensor on them."""

    __slots__ = ("host", "start", "stop")

    def __init__(self, host: Tensor, start: int, stop: int) -> None:
        self.host = host
        self.start = start
        self.stop = stop

    def overlaps(self, other: View) -> bool:
        """Whether two views of one block share a byte. Interleaved views, such as two sets of columns, do not."""
        if self.stop <= other.start or other.stop <= self.start:
            return False
        if self is other or (self.host.is_contiguous() and other.host.is_contiguous()):
            return True
        start = min(self.start, other.start)
        marks = torch.zeros(max(self.stop, other.stop) - start, dtype=torch.bool, device="cpu")
        self._bytes_in(marks, start).fill_(True)
        return bool(other._bytes_in(marks, start).any())

    def _bytes_in(self, marks: Tensor, start: int) -> Tensor:
        width = self.host.element_size()
        strides = [stride * width for stride in self.host.stride()]
        return marks.as_strided((*self.host.shape, width), (*strides, 1), self.start - start)
