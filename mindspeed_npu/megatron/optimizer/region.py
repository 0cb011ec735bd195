"""One storage that is bf16 weights between steps and fp32 masters during them. See `layout`."""

import torch
from torch import Tensor

from mindspeed_npu.backends import masters as kernels
from mindspeed_npu.master_weights.pieces import ceil_div, piece_size
from mindspeed_npu.master_weights.split import SplitMaster
from mindspeed_npu.megatron.optimizer import layout


class Region:
    """Merging and splitting move bits and lose none, a neighbour's weights included.

    Each piece is converted into scratch memory before any slot changes, and `split` takes up wherever `merge` stopped,
    so running out of memory halfway can be undone too.
    """

    def __init__(self, slots: Tensor, size: int, weights_first: bool, holds_low: bool) -> None:
        count, self._slots, self._holds_low = len(slots) // 2, slots.view(torch.int16), holds_low
        self._pieces = layout.cut(count, size, weights_first)
        self._num_split = len(self._pieces)
        carries = self._slots.new_zeros(ceil_div(count, kernels.CARRIES_PER_WORD))
        if holds_low:
            blocks = self._slots.split(size)
            lows = [blocks[layout.resting_block(index, len(self._pieces))] for index in range(len(self._pieces))]
        else:
            lows = list(self._slots.new_zeros(count).split(size))
        self._parts = [
            SplitMaster(slots[piece.weight], low, words)
            for piece, low, words in zip(
                self._pieces, lows, carries.split(size // kernels.CARRIES_PER_WORD), strict=True
            )
        ]

    @classmethod
    def around(cls, weights: Tensor, among: int = 0) -> tuple["Region", Tensor]:
        """A region in new memory, and its bf16 slots, which start with a copy of the non-empty `weights`."""
        size = piece_size(weights.numel(), among)
        slots = weights.new_zeros(2 * size * ceil_div(weights.numel(), size))
        slots[: weights.numel()].view(weights.shape).copy_(weights)
        return cls(slots, size, weights_first=True, holds_low=True), slots

    @classmethod
    def within(cls, bucket: Tensor, rank: int, world_size: int, among: int = 0) -> "Region":
        """A region over this rank's shard of a bucket of weights and a neighbour's."""
        count, first = len(bucket) // world_size, layout.first_borrowed_shard(rank, world_size)
        slots = bucket[first * count : (first + 2) * count]
        return cls(slots, piece_size(count, among), first == rank, holds_low=False)

    def masters(self, elements: slice) -> Tensor:
        """An fp32 view that is meaningful only while the region is merged."""
        return self._slots.view(torch.float32)[elements]

    def runs(self, elements: slice) -> list[tuple[SplitMaster, slice]]:
        """The pieces that hold `elements` while the region is split, in order, each with its own share of them."""
        runs = []
        for piece, part in sorted(zip(self._pieces, self._parts, strict=True), key=lambda pair: pair[0].elements.start):
            start, stop = max(elements.start, piece.elements.start), min(elements.stop, piece.elements.stop)
            if start < stop:
                runs.append((part, slice(start - piece.elements.start, stop - piece.elements.start)))
        return runs

    def merge(self) -> None:
        while self._num_split:
            piece, (weight, low, carries) = self._pieces[self._num_split - 1], self._parts[self._num_split - 1]
            seat, master = self._slots[piece.seat], torch.empty_like(weight, dtype=torch.float32)
            kernels.merge(weight, seat if self._holds_low else low, carries, master)
            if not self._holds_low:
                low.copy_(seat)
            self._move(piece.passing, piece.weight)
            self._slots[piece.master].copy_(master.view(torch.int16))
            self._num_split -= 1
            del master

    def split(self) -> None:
        while self._num_split < len(self._pieces):
            piece, (weight, low, carries) = self._pieces[self._num_split], self._parts[self._num_split]
            seat, new_weight, new_low = self._slots[piece.seat], torch.empty_like(weight), torch.empty_like(low)
            kernels.split(self.masters(piece.elements), new_weight, new_low, carries)
            self._move(piece.weight, piece.passing)
            if self._holds_low:
                seat.copy_(new_low)
            else:
                seat.copy_(low)
                low.copy_(new_low)
            weight.copy_(new_weight)
            self._num_split += 1
            del new_weight, new_low

    def _move(self, source: slice, target: slice) -> None:
        if source != target:
            self._slots[target].copy_(self._slots[source])
