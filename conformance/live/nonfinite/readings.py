"""Brings the least and the greatest value of tensors to the host, in order, and never waits for their device.

Extremes cannot overflow as a sum can, and they tell NaN, Inf and -Inf apart.
"""

import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from conformance.live.inspector import can_read

# The same memory leaves a module, then its parent, and enters the next, whole or in slices.
_REMEMBERED = 12
# On the CPU, fewer values are read sooner than they are looked up.
_FEWEST_REMEMBERED = 8192
# Each holds two of the allocator's smallest blocks until it is sent.
_MOST_UNSENT = 4096

Extremes = tuple[float, float]


@dataclass(eq=False)
class Reading:
    on_device: tuple[Tensor, Tensor] | None
    extremes: Extremes = (0.0, 0.0)


class _Known(NamedTuple):
    """A stretch of memory that has been read. Its reading does for any part of it, since the whole is judged first."""

    storage: weakref.ref[Any]
    state: tuple[torch.dtype, int]
    start: int
    stop: int
    reading: Reading | None


@dataclass
class _Batch:
    # Each is called once its reading has arrived, if that is not finite or there is none.
    calls: list[tuple[Reading | None, Callable[..., None]]] = field(default_factory=list)
    unsent: defaultdict[tuple[Any, torch.dtype], list[Reading]] = field(default_factory=lambda: defaultdict(list))
    copies: list[tuple[list[Reading], Tensor, Any]] = field(default_factory=list)
    sent_at: float = 0.0


class Readings:
    def __init__(self, pass_over: Callable[[str], None]) -> None:
        self._pass_over = pass_over
        self._open, self._sent = _Batch(), deque[_Batch]()
        self._recent: dict[int, _Known] = {}
        # No event may be queried while a graph is captured, not even by another thread.
        self._is_capturing = False

    def take(self, tensor: Tensor) -> Reading | None:
        """None if there is nothing more to learn."""
        dtype = tensor.dtype
        if not (dtype.is_floating_point or dtype.is_complex) or (values := self._plain(tensor)) is None:
            return None
        storage = values.untyped_storage()
        if not (size := values.numel()) or not storage.nbytes():
            return None
        if values.is_inference() or (size < _FEWEST_REMEMBERED and values.is_cpu):
            return self._read(values)
        if not (is_dense := values.is_contiguous()):
            values = _in_memory_order(values)
            is_dense = values.is_contiguous()
        start, state = int(values.storage_offset()), (dtype, values._version)
        stop = start + (values.numel() if is_dense else _span(values))
        known = self._recent.pop(id(storage), None)
        if not (
            known and known.storage() is storage and known.state == state and known.start <= start <= stop <= known.stop
        ):
            known = _Known(weakref.ref(storage), state, start, stop if is_dense else start, self._read(values))
        self._recent[id(storage)] = known
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return known.reading

    def forget(self) -> None:
        """Collectives, and writes through `.data`, change a tensor but not its version."""
        self._recent.clear()

    def then(self, call: Callable[..., None], reading: Reading | None = None) -> None:
        """Queues `call(extremes)` for a reading that proves not finite, or without one, `call()`."""
        self._open.calls.append((reading, call))
        if len(self._open.calls) >= _MOST_UNSENT:
            self.send()

    def send(self) -> None:
        if not self._open.calls or not all(self._can_read(stream.device) for stream, _ in self._open.unsent):
            return
        batch, self._open = self._open, _Batch()
        for (stream, _), readings in batch.unsent.items():
            with torch.get_device_module(stream.device).stream(stream):
                values = torch.stack([value for reading in readings for value in reading.on_device or ()])
                on_host = torch.empty(len(values), dtype=values.dtype, device="cpu", pin_memory=True)
                batch.copies.append((readings, on_host.copy_(values, non_blocking=True), stream.record_event()))
            for reading in readings:
                reading.on_device = None
        batch.sent_at = time.monotonic()
        self._sent.append(batch)

    def deliver(self, wait: bool = False, older_than: float = 0.0) -> None:
        """Makes the calls whose readings have arrived. Only a user who asks for the result has it `wait`."""
        while self._sent and (wait or not self._is_capturing):
            batch = self._sent[0]
            for _, _, event in batch.copies:
                if wait:
                    event.synchronize()
                elif time.monotonic() - batch.sent_at < older_than or not event.query():
                    return
            self._sent.popleft()
            for readings, on_host, _ in batch.copies:
                values = on_host.tolist()
                for reading, least, greatest in zip(readings, values[::2], values[1::2], strict=True):
                    reading.extremes = least, greatest
            for arrived, call in batch.calls:
                if arrived is None:
                    call()
                elif not all(map(math.isfinite, arrived.extremes)):
                    call(arrived.extremes)

    def _read(self, values: Tensor) -> Reading | None:
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        elif values.element_size() == 1:
            values = values.bfloat16()
        if values.is_cpu:
            # A sum is quicker here, and a finite one settles the matter.
            if math.isfinite(values.sum().item()):
                return None
            least, greatest = torch.aminmax(values)
            return Reading(None, (float(least), float(greatest)))
        reading = Reading(torch.aminmax(values))
        stream = torch.get_device_module(values.device).current_stream(values.device)
        self._open.unsent[stream, values.dtype].append(reading)
        return reading

    def _plain(self, tensor: Tensor) -> Tensor | None:
        """This rank's values, or None where they cannot be read without a wait or a side effect."""
        if type(tensor) not in (Tensor, Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
            tensor = _unwrapped(tensor)
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            self._pass_over(f"tensors of the class {type(tensor).__name__}")
        elif torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._C._is_tracing():
            self._pass_over("tensors under torch.func or torch.jit.trace")
        elif tensor.is_cpu or self._can_read(tensor.device):
            return tensor.detach() if tensor.requires_grad else tensor
        return None

    def _can_read(self, device: torch.device) -> bool:
        readable = can_read(device)
        self._is_capturing = not readable and device.type != "meta"
        if self._is_capturing:
            self._pass_over("captured graphs")
        return readable


def _unwrapped(tensor: Tensor) -> Tensor:
    tensor = getattr(tensor, "_local_tensor", tensor)
    # The result of a functional collective, once it has been waited for.
    if getattr(tensor, "completed", False):
        tensor = cast(Any, tensor).elem
    if tensor.layout == torch.jagged:
        return cast(Tensor, vars(tensor)["_values"])
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()
    return tensor


def _span(tensor: Tensor) -> int:
    return 1 + sum(step * (size - 1) for step, size in zip(tensor.stride(), tensor.shape, strict=True))


def _in_memory_order(tensor: Tensor) -> Tensor:
    """The same values without repeats, so that a transposed or expanded tensor is not copied."""
    axes = sorted(
        ((step, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True) if step), reverse=True
    )
    return tensor.as_strided([size for _, size in axes], [step for step, _ in axes])
