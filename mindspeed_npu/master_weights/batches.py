"""Regroups an optimizer's tensors into launches of a good size: a large one in pieces, and small ones together."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.backends.masters.joining import joined, joined_masters
from mindspeed_npu.master_weights.entries import following
from mindspeed_npu.master_weights.moments import Moment, opened
from mindspeed_npu.master_weights.pieces import LARGEST_PIECE, piece_size, pieces
from mindspeed_npu.master_weights.split import SplitMaster

# Joining copies a tensor there and back. Above this, the device is busy for longer than its launches take the host.
_LARGEST_JOINED = 2**21
# Where nothing is copied. The host prepares the next launch while the device works on this one.
_MOST_IN_PLACE = 2**28


class Member(NamedTuple):
    """One tensor's operands, all flat but the moments. An fp32 `weight` is its own `master`."""

    weight: Tensor
    master: SplitMaster | Tensor
    grad: Tensor
    moments: Sequence[Moment]
    # Holds the step count.
    state: dict[str, Any]

    def part(self, span: slice) -> "Member":
        """Its moments stay whole."""
        master = self.master.part(span) if isinstance(self.master, SplitMaster) else self.master[span]
        return Member(self.weight[span], master, self.grad[span], self.moments, self.state)


class Batch(NamedTuple):
    """Whole members of one kind, or the `span` of one."""

    members: list[Member]
    span: slice | None = None

    @contextmanager
    def moments(self) -> Iterator[list[list[Tensor]]]:
        """For each moment, every member's flat values, to be changed in place."""
        kinds = list(zip(*(member.moments for member in self.members), strict=True))
        with opened(kinds, self.span) as values:
            yield values

    @contextmanager
    def master(self) -> Iterator[Tensor]:
        """The members' whole masters as `joined` lays them, to be changed in place."""
        masters: list[Any] = [member.master for member in self.members]
        if isinstance(masters[0], SplitMaster):
            with joined_masters(masters) as parts:
                yield (master := SplitMaster(*parts).read(whole=True))
                SplitMaster(*parts).write(master, whole=True)
        elif self.members[0].weight.dtype == torch.float16:
            with joined([member.weight for member in self.members]) as weight, joined(masters) as master:
                yield master.copy_(following(weight, master))
                weight.copy_(master)
        else:
            with joined(masters) as master:
                yield master


def batches(members: Iterable[Member], among: int, in_place: bool = False) -> Iterator[Batch]:
    """Covers each element once. `in_place` says that the kernel needs no temporaries, whatever it is given."""
    filling: dict[Hashable, tuple[list[Member], int]] = {}
    piece = piece_size(among)
    for member in members:
        count, first = len(member.weight), member.moments[0]
        is_plain, shared = isinstance(first, Tensor), getattr(first, "shared", None)
        if not count:
            continue
        # Moments that were compressed together stay together.
        if shared or (in_place and is_plain):
            most = _MOST_IN_PLACE
        else:
            spans = pieces(count, among) if isinstance(first, Tensor) else first.spans
            # On the CPU a call costs less than a copy.
            if member.weight.is_cpu or len(spans) > 1 or (is_plain and count > _LARGEST_JOINED):
                yield from (Batch([member.part(span)], span) for span in spans)
                continue
            # The codec may take twice the launches of the update itself.
            most = piece if is_plain else min(2 * piece, LARGEST_PIECE)
            # There no values are expanded, and a piece costs the host as much as its bytes cost the card.
            if in_place and member.weight.is_cuda:
                most = max(most, min(among // 16, _MOST_IN_PLACE))
        kind = (
            member.weight.device,
            member.weight.dtype,
            member.grad.dtype,
            is_plain,
            shared,
            getattr(first, "coder", None),
        )
        waiting, total = filling.get(kind, ([], 0))
        if waiting and total + count > most:
            yield Batch(waiting)
            waiting, total = [], 0
        waiting.append(member)
        filling[kind] = waiting, total + count
    yield from (Batch(waiting) for waiting, _ in filling.values())
