"""Moves bytes between ranks over gloo. Every collective is one exchange of a message with each peer.

Reductions are then done by the receiver, in rank order and in the tensor's own dtype. So they cover HCCL's dtypes, not
gloo's, and give the same bits on every rank.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.emulator.device import memory
from conformance.emulator.errors import RefusedError

# Every message starts with a label, and is padded, so that what follows is aligned for any dtype.
_WORD = 8

Reduction = Callable[[Sequence[Tensor]], Tensor]


@dataclass
class Route:
    """The tensor that goes to each peer, and the one that each peer's data goes into; peers are ranks in the group."""

    sends: Mapping[int, Tensor] = field(default_factory=dict)
    receives: Mapping[int, Tensor] = field(default_factory=dict)
    reduction: Reduction | None = None  # If given, `receives` names one tensor for all peers.
    peer: int | None = None  # The only other rank that takes part, for a send or a receive.


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else memory.host(tensor)


def _message_size(tensor: Tensor | None) -> int:
    return _WORD + (0 if tensor is None else -(-tensor.nbytes // _WORD) * _WORD)


def _label(name: str, tensor: Tensor | None) -> int:
    return zlib.crc32(f"{name} {0 if tensor is None else tensor.nbytes}".encode())


def _payload(message: Tensor, like: Tensor) -> Tensor:
    return message[_WORD : _WORD + like.nbytes].view(like.dtype).view(like.shape)


class Receipt:
    """An exchange under way."""

    def __init__(self, name: str, route: Route, work: dist.Work | None, messages: Mapping[int, Tensor]) -> None:
        self.name = name
        self.work = work
        self.messages = messages
        self.reduction = route.reduction
        self.is_collective = route.peer is None
        self.receives = route.receives
        self.addresses = {peer: tensor.untyped_storage().data_ptr() for peer, tensor in route.receives.items()}

    def has_arrived(self) -> bool:
        # Gloo cannot poll a send or a receive, so asking leads to the wait.
        return self.work is None or not self.is_collective or self.work.is_completed()

    def deliver(self) -> None:
        if self.work is not None:
            self.work.wait()
        for peer, message in self.messages.items():
            if message[:_WORD].view(torch.int64).item() != _label(self.name, self.receives.get(peer)):
                raise RefusedError(
                    f"Rank {peer} of the group is in another collective than this rank's {self.name}, or passed "
                    "another size. On a device the ranks would hang, or exchange garbage."
                )
        # A storage that was emptied meanwhile is harmless on a device, where the allocator waits for HCCL.
        targets = {
            peer: _on_host(tensor)
            for peer, tensor in self.receives.items()
            if tensor.untyped_storage().data_ptr() == self.addresses[peer]
        }
        parts = [_payload(self.messages[peer], target) for peer, target in targets.items()]
        if self.reduction is None:
            for target, part in zip(targets.values(), parts, strict=True):
                target.copy_(part)
        elif parts:
            next(iter(targets.values())).copy_(self.reduction(parts))


class Transport:
    def __init__(self, gloo: Any) -> None:
        self.gloo = gloo
        self.rank = gloo.rank()
        self.size = gloo.size()

    def start(self, name: str, route: Route) -> Receipt:
        """Copies what is to be sent, and starts the exchange."""
        if route.peer is not None:
            return self._start_pair(route, route.peer)
        peers = range(self.size)
        outgoing, send_sizes = _pack(name, [route.sends.get(peer) for peer in peers])
        receive_sizes = [_message_size(route.receives.get(peer)) for peer in peers]
        if self.size == 1:
            return Receipt(name, route, None, {0: outgoing})
        incoming = torch.zeros(sum(receive_sizes), dtype=torch.uint8, device="cpu")
        work = self.gloo.alltoall_base(incoming, outgoing, receive_sizes, send_sizes)
        return Receipt(name, route, work, dict(enumerate(incoming.split(receive_sizes))))

    def _start_pair(self, route: Route, peer: int) -> Receipt:
        # HCCL has no tags: messages between two ranks match in order.
        name = "send or recv"
        if route.sends:
            outgoing, _ = _pack(name, [route.sends[peer]])
            return Receipt(name, route, self.gloo.send([outgoing], peer, 0), {})
        incoming = torch.zeros(_message_size(route.receives[peer]), dtype=torch.uint8, device="cpu")
        return Receipt(name, route, self.gloo.recv([incoming], peer, 0), {peer: incoming})


def _pack(name: str, tensors: Sequence[Tensor | None]) -> tuple[Tensor, list[int]]:
    sizes = [_message_size(tensor) for tensor in tensors]
    packed = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu")
    words, start = packed.view(torch.int64), 0
    for tensor, message in zip(tensors, packed.split(sizes), strict=True):
        words[start] = _label(name, tensor)
        start += len(message) // _WORD
        if tensor is not None:
            _payload(message, tensor).copy_(_on_host(tensor))
    return packed, sizes
