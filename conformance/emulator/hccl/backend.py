"""What a process group holds under the backend name "hccl"."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import Tensor

from conformance.emulator.errors import RefusedError
from conformance.emulator.hccl.routes import Routes
from conformance.emulator.hccl.transport import Route, Transport
from conformance.emulator.hccl.work import Collective, CommStream, Work

_communicators: WeakValueDictionary[str, Backend] = WeakValueDictionary()


@cache
def _gloo_device(process: int) -> Any:
    """One network thread for all groups of a process."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface:
        return dist.ProcessGroupGloo.create_device(interface=interface)
    return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")


class Backend(dist.ProcessGroupGloo):
    """Its gloo half carries the bytes. Its methods are those that torch_npu and its users call on HCCL's backend."""

    def __init__(self, group: Any, _options: Any = None) -> None:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [_gloo_device(os.getpid())]
        options._timeout = group.timeout
        options._threads = 1
        super().__init__(group.store, group.group_rank, group.group_size, options)
        self.routes = Routes(group.group_rank, group.group_size)
        self.comm_streams: defaultdict[tuple[str, int] | None, CommStream] = defaultdict(CommStream)
        self.started: Counter[tuple[int, ...]] = Counter()  # Collectives, and messages from one rank to another.
        self.coalesced: list[Collective] | None = None
        self.comm_name = f"group_name_{group.group_id}"
        self.is_connected = False
        _communicators[self.comm_name] = self

    def launch(self, name: str, routes: Sequence[Route], outputs: Sequence[Tensor] = ()) -> Work:
        self.is_connected = True
        peer = routes[0].peer if routes else None
        collective = Collective(
            name, routes, Transport(self), self.comm_streams[None if peer is None else (name, peer)]
        )
        if self.coalesced is not None:
            self.coalesced.append(collective)
            return Work([collective]).released()
        return Work([collective], outputs, blocks_host=name == "barrier")

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        self.is_connected |= init_comm
        return self.comm_name if self.is_connected else ""

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        return self.launch("all_gather", [self.routes.all_gather(outputs[0], inputs[0])])

    def all_gather_into_tensor_uneven(self, output: Tensor, tensor: Tensor, rows: list[int]) -> Work:
        return self.launch("all_gather", [self.routes.all_gather_flat(output, tensor, rows)])

    def reduce_scatter_tensor_uneven(self, output: Tensor, tensor: Tensor, rows: list[int], opts: Any) -> Work:
        return self.launch(
            "reduce_scatter", [self.routes.reduce_scatter_flat(output, tensor, opts.reduceOp.op.name, rows)]
        )

    def batch_isend_irecv(self, kinds: list[str], tensors: list[Tensor], peers: list[int]) -> Work:
        self.start_coalescing()
        try:
            for kind, tensor, peer in zip(kinds, tensors, peers, strict=True):
                route = self.routes.send(tensor, peer) if kind == "isend" else self.routes.recv(tensor, peer)
                self.launch(kind.removeprefix("i"), [route])
        finally:
            work = self.end_coalescing()
        return work

    def start_coalescing(self) -> None:
        self.coalesced = []

    def end_coalescing(self) -> Work:
        collectives, self.coalesced = self.coalesced, None
        return Work(collectives or [])


def exchange_now(comm_name: str, world_size: int, name: str, route: Route) -> None:
    """The collective inside a fused operator, on host tensors."""
    Transport(communicator(comm_name, world_size)).start(name, route).deliver()


def communicator(comm_name: str, world_size: int) -> Backend:
    backend = _communicators.get(comm_name)
    if backend is None or not backend.is_connected:
        raise RefusedError(f"hcom {comm_name!r} names no communicator: take it from get_hccl_comm_name.")
    if backend.routes.size != world_size:
        raise RefusedError(f"hcom {comm_name!r} has {backend.routes.size} ranks, not the {world_size} that were given.")
    return backend
