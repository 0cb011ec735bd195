"""Collectives between launch and wait: inputs are taken at the launch, and outputs hold poison until the wait."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.emulator.cann import runtime
from conformance.emulator.device import counters, memory, races
from conformance.emulator.device.history import PendingAccess, call_site
from conformance.emulator.device.races import Access
from conformance.emulator.dispatch.interception import current_stream
from conformance.emulator.dispatch.operators import host_only
from conformance.emulator.errors import RefusedError
from conformance.emulator.hccl.transport import Receipt, Route, Transport


class CommStream:
    """One of HCCL's own streams: a group has one for its collectives, and one for each direction to each peer."""

    def __init__(self) -> None:
        self.collectives: deque[Collective] = deque()
        self.lock = threading.RLock()


_busy_comm_streams: dict[CommStream, None] = {}


class Collective:
    """One collective, or one send or receive."""

    def __init__(self, name: str, routes: Sequence[Route], transport: Transport, comm_stream: CommStream) -> None:
        self.comm_stream = comm_stream
        self.site = call_site(name)
        self.completed: runtime.Mark | None = None
        stream = current_stream()
        with host_only(), comm_stream.lock:
            self.accesses = [access for route in routes for access in _accesses(name, route)]
            races.check(self.accesses, stream, self.site, comm_stream)
            if any(block.history and block.history.in_flight for block, _, _ in self.accesses):
                for earlier in comm_stream.collectives:
                    if earlier._writes_any(self.accesses):
                        earlier._deliver()
            self.launched = runtime.Mark(stream)
            self.receipts: list[Receipt] = [transport.start(name, route) for route in routes]
            self.pending = [PendingAccess(view, writes, self.site, comm_stream) for _, view, writes in self.accesses]
            for (block, view, writes), pending in zip(self.accesses, self.pending, strict=True):
                races.history_of(block).in_flight.append(pending)
                if writes:
                    memory.poison(view.host)
            comm_stream.collectives.append(self)
            _busy_comm_streams[comm_stream] = None
        counters.operators[name] += 1

    def _writes_any(self, accesses: Sequence[Access]) -> bool:
        return any(
            writes and block is other_block and view.overlaps(other_view)
            for block, view, writes in self.accesses
            for other_block, other_view, _ in accesses
        )

    def _deliver(self) -> None:
        while self.receipts:
            self.receipts.pop(0).deliver()

    def has_arrived(self) -> bool:
        return all(receipt.has_arrived() for receipt in self.receipts)

    def complete(self) -> None:
        """Orders the current stream after this collective, and so after those before it on its communication stream."""
        stream = current_stream()
        with host_only(), self.comm_stream.lock:
            while self.completed is None:
                self.comm_stream.collectives.popleft()._complete_on(stream)
            if not self.comm_stream.collectives:
                _busy_comm_streams.pop(self.comm_stream, None)
        self.completed.precede(stream)

    def _complete_on(self, stream: int) -> None:
        try:
            self._deliver()
        finally:
            self.launched.precede(stream)
            runtime.library.emulator_tick(stream)
            self.completed = runtime.Mark(stream)
            for (block, _, _), pending in zip(self.accesses, self.pending, strict=True):
                history = races.history_of(block)
                history.in_flight = [other for other in history.in_flight if other is not pending]
            # HCCL tells the allocator of its use, so a free cannot overtake it.
            races.record(self.accesses, stream, self.site, protected=True)
            self.accesses, self.pending, self.receipts = [], [], []


def _accesses(name: str, route: Route) -> list[Access]:
    reads = {id(tensor): tensor for tensor in route.sends.values()}.values()
    writes = {id(tensor): tensor for tensor in route.receives.values()}.values()
    accesses = [(*memory.locate(tensor), False) for tensor in reads]
    accesses += [(*memory.locate(tensor), True) for tensor in writes]
    if any(block.swapped for block, _, _ in accesses):
        raise RefusedError(f"{name} cannot touch swapped memory.")
    return accesses


def complete_all() -> None:
    for comm_stream in list(_busy_comm_streams):
        for collective in list(comm_stream.collectives):
            collective.complete()


# C++ holds a Work without holding its Python half, which therefore has to be kept alive until it has been waited for.
_unwaited: set[Work] = set()
_just_released: deque[Work] = deque(maxlen=256)


class Work(dist.Work):
    """What the program waits on."""

    def __init__(
        self, collectives: Sequence[Collective], outputs: Sequence[Tensor] = (), *, blocks_host: bool = False
    ) -> None:
        super().__init__()
        self.collectives = collectives
        self.outputs = [weakref.ref(output) for output in outputs]
        self.blocks_host = blocks_host
        _unwaited.add(self)

    def released(self) -> Work:
        """Stops keeping this object alive, beyond the time that it takes to reach its caller."""
        if self in _unwaited:
            _unwaited.discard(self)
            _just_released.append(self)
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.released()
        for collective in self.collectives:
            collective.complete()
        if self.blocks_host:
            self.blocks_host = False
            runtime.library.aclrtSynchronizeStream(ctypes.c_void_p(current_stream()))
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not all(collective.has_arrived() for collective in self.collectives):
            return False
        self.wait()
        return bool(torch.get_device_module("npu").current_stream().query())

    def result(self) -> list[Tensor]:
        return [output for reference in self.outputs if (output := reference()) is not None]

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """Counts as the wait, since nothing else would complete the future."""
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        outputs = self.result()
        self.wait()
        future.set_result(outputs)
        return future
