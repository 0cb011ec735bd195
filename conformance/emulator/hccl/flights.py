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

from conformance.emulator import memory, meters, ordering, runtime
from conformance.emulator.errors import RefusedError
from conformance.emulator.hccl.transport import Receipt, Route, Transport
from conformance.emulator.interception import current_stream
from conformance.emulator.operators import host_only
from conformance.emulator.ordering import Hold, Touch


class Lane:
    """One of HCCL's own streams: a group has one for its collectives, and one for each direction to each peer."""

    def __init__(self) -> None:
        self.flights: deque[Flight] = deque()
        self.lock = threading.RLock()


_busy_lanes: dict[Lane, None] = {}


class Flight:
    """One collective, or one send or receive."""

    def __init__(self, name: str, routes: Sequence[Route], transport: Transport, lane: Lane) -> None:
        self.lane = lane
        self.site = ordering.call_site(name)
        self.landed: runtime.Mark | None = None
        stream = current_stream()
        with host_only(), lane.lock:
            self.touches = [touch for route in routes for touch in _touches(name, route)]
            ordering.check(self.touches, stream, self.site, lane)
            if any(block.history and block.history.in_flight for block, _, _ in self.touches):
                for earlier in lane.flights:
                    if earlier._writes_any(self.touches):
                        earlier._deliver()
            self.launched = runtime.Mark(stream)
            self.receipts: list[Receipt] = [transport.start(name, route) for route in routes]
            self.holds = [Hold(view, writes, self.site, lane) for _, view, writes in self.touches]
            for (block, view, writes), hold in zip(self.touches, self.holds, strict=True):
                ordering.history_of(block).in_flight.append(hold)
                if writes:
                    memory.poison(view.host)
            lane.flights.append(self)
            _busy_lanes[lane] = None
        meters.operators[name] += 1

    def _writes_any(self, touches: Sequence[Touch]) -> bool:
        return any(
            writes and block is other_block and view.overlaps(other_view)
            for block, view, writes in self.touches
            for other_block, other_view, _ in touches
        )

    def _deliver(self) -> None:
        while self.receipts:
            self.receipts.pop(0).deliver()

    def has_arrived(self) -> bool:
        return all(receipt.has_arrived() for receipt in self.receipts)

    def land(self) -> None:
        """Orders the current stream after this flight, and so after those before it in its lane."""
        stream = current_stream()
        with host_only(), self.lane.lock:
            while self.landed is None:
                self.lane.flights.popleft()._land_on(stream)
            if not self.lane.flights:
                _busy_lanes.pop(self.lane, None)
        self.landed.precede(stream)

    def _land_on(self, stream: int) -> None:
        try:
            self._deliver()
        finally:
            self.launched.precede(stream)
            runtime.library.emulator_tick(stream)
            self.landed = runtime.Mark(stream)
            for (block, _, _), hold in zip(self.touches, self.holds, strict=True):
                history = ordering.history_of(block)
                history.in_flight = [other for other in history.in_flight if other is not hold]
            # HCCL tells the allocator of its use, so a free cannot overtake it.
            ordering.record(self.touches, stream, self.site, protected=True)
            self.touches, self.holds, self.receipts = [], [], []


def _touches(name: str, route: Route) -> list[Touch]:
    reads = {id(tensor): tensor for tensor in route.sends.values()}.values()
    writes = {id(tensor): tensor for tensor in route.receives.values()}.values()
    touches = [(*memory.locate(tensor), False) for tensor in reads]
    touches += [(*memory.locate(tensor), True) for tensor in writes]
    if any(block.swapped for block, _, _ in touches):
        raise RefusedError(f"{name} cannot touch swapped memory.")
    return touches


def land_all() -> None:
    for lane in list(_busy_lanes):
        for flight in list(lane.flights):
            flight.land()


# C++ holds a Work without holding its Python half, which therefore has to be kept alive until it has been waited for.
_unwaited: set[Work] = set()
_just_released: deque[Work] = deque(maxlen=256)


class Work(dist.Work):
    """What the program waits on."""

    def __init__(self, flights: Sequence[Flight], outputs: Sequence[Tensor] = (), *, blocks_host: bool = False) -> None:
        super().__init__()
        self.flights = flights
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
        for flight in self.flights:
            flight.land()
        if self.blocks_host:
            self.blocks_host = False
            runtime.library.aclrtSynchronizeStream(ctypes.c_void_p(current_stream()))
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not all(flight.has_arrived() for flight in self.flights):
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
