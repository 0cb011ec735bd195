"""Several storages in one call of the codec, where each call is a chain of launches."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from mindspeed_npu.backends.codec.tables import SymbolTable
from mindspeed_npu.compression import side_work
from mindspeed_npu.compression.passes import after_backward, in_backward
from mindspeed_npu.compression.tensors import compress_with, decompress


class Bundle:
    """Flat tensors of one dtype. Backward reads them close together, so it decodes them all at once."""

    def __init__(self, tensors: Sequence[Tensor], table: SymbolTable) -> None:
        joined = torch.cat([tensor.view(torch.int16) for tensor in tensors])
        self.dtype, self.device = tensors[0].dtype, joined.device
        self.compressed = compress_with(joined.view(self.dtype), table)
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()

    def decode(self, members: Sequence["Member"]) -> None:
        """On the side stream. Each gets memory of its own, which goes as soon as backward is done with it."""
        with torch.inference_mode(False):
            outs = [torch.empty(member.count, dtype=self.dtype, device=self.device) for member in members]

        def decode() -> None:
            decoded = decompress(self.compressed)
            parts = [decoded[member.start : member.start + member.count].view(torch.int16) for member in members]
            torch._foreach_copy_([out.view(torch.int16) for out in outs], parts)

        wait = side_work.start(decode, outs[0], [side_work.current_stream(self.device)], *outs[1:])
        for member, out in zip(members, outs, strict=True):
            member.decoded = out, wait


class Member:
    def __init__(self, bundle: Bundle, start: int, count: int) -> None:
        self.bundle, self.start, self.count = bundle, start, count
        self.decoded: tuple[Tensor, side_work.Wait] | None = None
        bundle.members.add(self)

    def take(self) -> tuple[Tensor, side_work.Wait]:
        """Its values, and the wait that must come before they are read."""
        if self.decoded is None:
            others = [each for each in self.bundle.members if each is not self and not each.decoded and in_backward()]
            self.bundle.decode([self, *others])
            for other in others:
                # This pass may never read it.
                after_backward(other, Member._forget)
        decoded, self.decoded = self.decoded, None
        assert decoded is not None
        return decoded

    def _forget(self) -> None:
        self.decoded = None
