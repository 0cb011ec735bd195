"""Where split masters live, and how they are merged for a step.

Between steps a weight's storage holds weights alone, and is looked up anew for each use: RL trainers free it, and
bring back only the weights, not always to the same place.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mindspeed_npu.backends import masters as kernels
from mindspeed_npu.master_weights.pieces import ceil_div, piece_size
from mindspeed_npu.master_weights.split import SplitMaster, zero_residual
from mindspeed_npu.megatron.optimizer import layout

# Returns flat weights.
Weights = Callable[[], Tensor]
Runs = list[tuple[SplitMaster, slice]]


class Apart:
    """The masters of one parameter or shard. They are updated split, unless they are merged into new memory."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self.residual = weights, zero_residual(weights())
        self._merged: Tensor | None = None

    def whole(self) -> SplitMaster:
        return SplitMaster.over(self._weights(), self.residual)

    def runs(self, elements: slice) -> Runs:
        return [(self.whole(), elements)]

    def masters(self, elements: slice) -> Tensor:
        assert self._merged is not None
        return self._merged[elements]

    def merge(self) -> None:
        self._merged, self.residual = self.whole().read(), self.residual.new_empty(0)

    def split(self) -> None:
        if self._merged is not None:
            self.residual = zero_residual(self._merged)
            self.whole().write(self._merged)
            self._merged = None


class Region:
    """A rank's shard of a bucket and a neighbour's, which are fp32 masters during a step. See `layout`.

    Merging and splitting move bits and lose none, the neighbour's weights included. Each piece is converted into
    scratch memory before any slot changes, and `split` takes up wherever `merge` stopped, so running out of memory
    halfway can be undone too.
    """

    def __init__(self, bucket: Weights, rank: int, world_size: int, among: int = 0) -> None:
        count, first = len(bucket()) // world_size, layout.first_borrowed_shard(rank, world_size)
        self._slots: Weights = lambda: bucket()[first * count : (first + 2) * count]
        self._count, self._size = count, piece_size(count, among)
        self._pieces = layout.cut(count, self._size, weights_first=first == rank)
        self._num_split = len(self._pieces)
        self.residual = zero_residual(bucket()[:count])

    def masters(self, elements: slice) -> Tensor:
        """An fp32 view that is meaningful only while the region is merged."""
        return self._slots().view(torch.float32)[elements]

    def runs(self, elements: slice) -> Runs:
        """The pieces that hold `elements` while the region is split, in order, each with its own share of them."""
        runs = []
        for index, piece in sorted(enumerate(self._pieces), key=lambda pair: pair[1].elements.start):
            start, stop = max(elements.start, piece.elements.start), min(elements.stop, piece.elements.stop)
            if start < stop:
                runs.append((self._part(index), slice(start - piece.elements.start, stop - piece.elements.start)))
        return runs

    def merge(self) -> None:
        slots = self._slots().view(torch.int16)
        while self._num_split:
            piece, (weight, low, carries) = self._pieces[self._num_split - 1], self._part(self._num_split - 1)
            master = torch.empty_like(weight, dtype=torch.float32)
            kernels.merge(weight, low, carries, master)
            low.copy_(slots[piece.seat])
            _move(slots, piece.passing, piece.weight)
            slots[piece.master].copy_(master.view(torch.int16))
            self._num_split -= 1
            del master

    def split(self) -> None:
        slots = self._slots().view(torch.int16)
        while self._num_split < len(self._pieces):
            piece, (weight, low, carries) = self._pieces[self._num_split], self._part(self._num_split)
            new_weight, new_low = torch.empty_like(weight), torch.empty_like(low)
            kernels.split(self.masters(piece.elements), new_weight, new_low, carries)
            _move(slots, piece.weight, piece.passing)
            slots[piece.seat].copy_(low)
            low.copy_(new_low)
            weight.copy_(new_weight)
            self._num_split += 1
            del new_weight, new_low

    def _part(self, index: int) -> SplitMaster:
        weight, start = self._slots()[self._pieces[index].weight], index * self._size
        words = self.residual[self._count + start // kernels.CARRIES_PER_WORD :]
        low = self.residual[start : start + len(weight)]
        return SplitMaster(weight, low, words[: ceil_div(len(weight), kernels.CARRIES_PER_WORD)])


def _move(slots: Tensor, source: slice, target: slice) -> None:
    if source != target:
        slots[target].copy_(slots[source])
