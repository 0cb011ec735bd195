"""Brings pieces from the host to the device and back, so that an upload, an update and a download run at once."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.master_weights.host_memory import OnHost

# One arrives, one is updated and one leaves.
PIECES_ON_DEVICE = 3


class Visit(NamedTuple):
    """`update` gets that span of each of `stores` on the device, and changes them in place."""

    stores: Sequence[OnHost]
    span: slice
    update: Callable[[list[Tensor]], None]


def visit_device(visits: Iterable[Visit], device: torch.device) -> None:
    """However this ends, no copy is left in flight, and the host holds the result of every update that returned."""
    arriving: deque[_Trip] = deque()
    leaving: deque[_Trip] = deque()

    def update_next() -> None:
        arriving[0].update()
        leaving.append(arriving.popleft())
        if len(leaving) > 1:
            leaving.popleft().finish()

    try:
        for visit in visits:
            arriving.append(_Trip(visit, device))
            if len(arriving) > 1:
                update_next()
        if arriving:
            update_next()
    finally:
        for trip in arriving:
            trip.uploaded.synchronize()
        for trip in leaving:
            trip.finish()


class _Trip:
    """Its device memory comes from the current stream's pool, which the next forward pass can use again.

    It is held until the host has seen the copies end. `record_stream` would instead let a host that runs ahead
    allocate the whole state.
    """

    def __init__(self, visit: Visit, device: torch.device) -> None:
        self._visit, self._runtime = visit, torch.get_device_module(device)
        self._up, self._down = _streams(device)
        self._main = self._runtime.current_stream(device)
        self._on_host = [store.read(visit.span) for store in visit.stores]
        self._on_device = [torch.empty(len(piece), dtype=piece.dtype, device=device) for piece in self._on_host]
        self.uploaded = self._copy(self._up, self._on_device, self._on_host)

    def update(self) -> None:
        self.uploaded.wait(self._main)
        self._visit.update(self._on_device)
        self._downloaded = self._copy(self._down, self._on_host, self._on_device)

    def finish(self) -> None:
        self._downloaded.synchronize()
        for store, piece in zip(self._visit.stores, self._on_host, strict=True):
            store.write(self._visit.span, piece)

    def _copy(self, stream: Any, targets: list[Tensor], sources: list[Tensor]) -> Any:
        """Follows the main stream's update, or its last use of memory that was just allocated. Returns an event."""
        stream.wait_stream(self._main)
        with self._runtime.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        done = self._runtime.Event()
        done.record(stream)
        return done


@cache
def _streams(device: torch.device) -> tuple[Any, Any]:
    runtime = torch.get_device_module(device)
    return runtime.Stream(device), runtime.Stream(device)
