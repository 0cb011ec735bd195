"""Moves bytes between ranks over gloo. Every collective is one exchange of a head of fixed size with each peer.

Gloo ends the process when a message is longer than its receiver expects. So the head says what its sender sends and
expects, and holds the data if they are few. More follow on their own, under a tag that only the same size matches.

Reductions are then done by the receiver, in rank order and in the tensor's own dtype. So they cover HCCL's dtypes, not
gloo's, and give the same bits on every rank.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.emulator.device import memory
from conformance.emulator.errors import RefusedError

# A head is two labels, of what is sent and of what is expected, and then room for data.
_LABELS, _ROOM = 16, 2032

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


def _label(name: str, tensor: Tensor | None) -> int:
    return zlib.crc32(f"{name} {0 if tensor is None else tensor.nbytes}".encode())


def _bytes(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.uint8, device="cpu")


def _payload(data: Tensor, like: Tensor) -> Tensor:
    return data[: like.nbytes].view(like.dtype).view(like.shape)


@dataclass
class Receipt:
    """An exchange under way."""

    name: str
    route: Route
    work: dist.Work | None = None  # That of the heads.
    heads: dict[int, Tensor] = field(default_factory=dict)
    data: dict[int, Tensor] = field(default_factory=dict)
    transfers: list[tuple[int, dist.Work]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.addresses = {peer: tensor.untyped_storage().data_ptr() for peer, tensor in self.route.receives.items()}
        self.sent = {peer: _label(self.name, tensor) for peer, tensor in self.route.sends.items()}
        self.route = replace(self.route, sends={})  # They have been copied, and the program may free them.

    def has_arrived(self) -> bool:
        # Gloo cannot poll a send or a receive, so asking leads to the wait.
        return self.work is None or self.route.peer is not None or self.work.is_completed()

    def _agrees(self, peer: int) -> bool:
        sends, expects = self.heads[peer][:_LABELS].view(torch.int64).tolist()
        mine = _label(self.name, self.route.receives.get(peer)), self.sent.get(peer, _label(self.name, None))
        return (sends, expects) == mine if self.route.peer is None else bool(sends == mine[0])

    def deliver(self) -> None:
        if self.work is not None:
            self.work.wait()
        at_odds = [peer for peer in self.heads if not self._agrees(peer)]
        for peer, transfer in self.transfers:
            if peer not in at_odds:
                transfer.wait()
        if at_odds:
            raise RefusedError(
                f"Rank {at_odds[0]} of the group is in another collective than this rank's {self.name}, or passed "
                "another size. On a device the ranks would hang, or exchange garbage."
            )
        # A storage that was emptied meanwhile is harmless on a device, where the allocator waits for HCCL.
        targets = {
            peer: _on_host(tensor)
            for peer, tensor in self.route.receives.items()
            if tensor.untyped_storage().data_ptr() == self.addresses[peer]
        }
        parts = [_payload(self.data[peer], target) for peer, target in targets.items()]
        if self.route.reduction is None:
            for target, part in zip(targets.values(), parts, strict=True):
                target.copy_(part)
        elif parts:
            next(iter(targets.values())).copy_(self.route.reduction(parts))


class Transport:
    def __init__(self, gloo: Any) -> None:
        self.gloo = gloo
        self.rank = gloo.rank()
        self.size = gloo.size()

    def start(self, name: str, route: Route) -> Receipt:
        """Copies what is to be sent, and starts the exchange."""
        peers: Sequence[int] = range(self.size)
        series: tuple[int, ...] = ()
        if route.peer is not None:  # HCCL has no tags: messages between two ranks match in order.
            name, peers = "send or recv", [route.peer]
            series = (self.rank, route.peer) if route.sends else (route.peer, self.rank)
        started: Counter[tuple[int, ...]] = self.gloo.started
        started[series] += 1
        receipt = Receipt(name, route)
        outgoing, incoming = _bytes(2, len(peers), _LABELS + _ROOM)
        labels = [[_label(name, route.sends.get(peer)), _label(name, route.receives.get(peer))] for peer in peers]
        outgoing.view(torch.int64)[:, :2] = torch.tensor(labels, device="cpu")

        def tag(tensor: Tensor) -> int:
            return _label(f"{name} {started[series]}", tensor) >> 1 or 1

        for peer, head, their_head in zip(peers, outgoing, incoming, strict=True):
            if (sent := route.sends.get(peer)) is not None:
                data = head[_LABELS:] if sent.nbytes <= _ROOM else _bytes(sent.nbytes)
                _payload(data, sent).copy_(_on_host(sent))
                if peer == self.rank:
                    receipt.data[peer] = data
                elif sent.nbytes > _ROOM:
                    receipt.transfers.append((peer, self.gloo.send([data], peer, tag(sent))))
            if (wanted := route.receives.get(peer)) is not None and peer != self.rank:
                data = receipt.data[peer] = their_head[_LABELS:] if wanted.nbytes <= _ROOM else _bytes(wanted.nbytes)
                if wanted.nbytes > _ROOM:
                    receipt.transfers.append((peer, self.gloo.recv([data], peer, tag(wanted))))

        if route.peer is not None and route.sends:
            receipt.work = self.gloo.send([outgoing], route.peer, 0)
        elif route.peer is not None:
            receipt.work, receipt.heads = self.gloo.recv([incoming], route.peer, 0), {route.peer: incoming[0]}
        else:
            receipt.work = self.gloo.alltoall_base(incoming, outgoing, [], []) if self.size > 1 else None
            receipt.heads = dict(enumerate(incoming if self.size > 1 else outgoing))
        return receipt
