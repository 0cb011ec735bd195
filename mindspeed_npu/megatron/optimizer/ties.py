"""MindSpeed rounds a master that lies halfway between two weights away from zero. Split masters hold only the even one.

So that a resumed run starts from the very weights that were saved, the model keeps MindSpeed's until the next step,
and they are even only while their masters are in use.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mindspeed_npu.master_weights.split import flat
from mindspeed_npu.megatron.optimizer.masters import Masters


class Ties:
    """Reads and writes `masters`."""

    def __init__(self, masters: Masters) -> None:
        self._masters = masters
        # The positions, and the bits of MindSpeed's weights there.
        self._odd: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def write(self, main: Tensor, values: Tensor) -> None:
        self._odd.pop(main, None)
        bits = flat(values).cpu().view(torch.int32)
        positions = (bits & 0x1FFFF == 0x8000).nonzero().view(-1)
        if self._masters.live_in_weights and len(positions):
            weights = self._bits(main).cpu()
            if torch.equal(weights, ((bits + 0x8000) >> 16).short()):
                self._odd[main] = positions, weights[positions]
        with self._even(main):
            self._masters.write(main, values)

    def read(self, main: Tensor) -> Tensor:
        with self._even(main):
            return self._masters.read(main)

    def settle(self) -> None:
        """Makes them even for good."""
        for main in self._odd:
            self._replace(main, 0, -1)
        self.forget()

    def forget(self) -> None:
        self._odd.clear()

    @contextmanager
    def _even(self, main: Tensor) -> Iterator[None]:
        self._replace(main, 0, -1)
        try:
            yield
        finally:
            self._replace(main, -1, 0)

    def _replace(self, main: Tensor, old: int, new: int) -> None:
        """Both count units from MindSpeed's weight. One that the script has overwritten stays."""
        if main in self._odd:
            (positions, odd), weights = self._odd[main], self._bits(main).to("cpu", copy=True)
            weights[positions] = torch.where(weights[positions] == odd + old, odd + new, weights[positions])
            self._bits(main).copy_(weights)

    def _bits(self, main: Tensor) -> Tensor:
        return self._masters.weights[main]().view(torch.int16)
