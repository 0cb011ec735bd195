"""A tensor in tiles, from its draft to its final size.

A draft has room for any data, so nothing can overflow, and the original may go at once. Its sizes travel to the host
behind it. Whichever call of the codec finds that they have arrived gives the unused room back.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.backends.codec.payloads import OpaquePayload
from mindspeed_npu.backends.codec.tiles import Draft, Tiles

# Memory is handed out in the host's order, so a host that ran ahead without bound would save none. Past both limits it
# waits for the oldest draft, while the device still has the work behind all the others to do.
_MOST_DRAFTS, _MOST_DRAFTED_BYTES = 4, 1 << 29
_WIDEST_NARROWED = 3

_drafted: deque[weakref.ref["Tiled"]] = deque()
# Backward runs on threads of its own.
_lock = threading.RLock()

Unpack = Callable[[Tiles, Tensor], None]


def _current_stream(device: torch.device) -> Any:
    return None if device.type == "cpu" else torch.get_device_module(device).current_stream(device)


def lookup(build: Callable[..., Tensor], device: torch.device, *arguments: Hashable) -> Tensor:
    """What `build` makes on the host. Sent once for each stream, so that nothing need wait for the copy."""
    return _sent(build, arguments, device, _current_stream(device))


def constant(numbers: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return lookup(_on_host, device, numbers, dtype)


def _on_host(numbers: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu")


@cache
def _sent(build: Callable[..., Tensor], arguments: tuple[Hashable, ...], device: torch.device, stream: Any) -> Tensor:
    with torch.inference_mode(False):
        on_host = build(*arguments)
        return on_host if stream is None else on_host.pin_memory().to(device, non_blocking=True)


def trim_drafts(wait: bool = False) -> None:
    """Trims the drafts whose sizes have arrived, or all of them."""
    with _lock:
        drafts = [each for reference in _drafted if (each := reference()) is not None and each.is_draft]
        while drafts:
            is_behind = len(drafts) > _MOST_DRAFTS and sum(each.values_nbytes for each in drafts) > _MOST_DRAFTED_BYTES
            if not (wait or is_behind or drafts[0].has_sizes()):
                break
            drafts.pop(0).trim()
        _drafted.clear()
        _drafted.extend(map(weakref.ref, drafts))


class _Part:
    """Tiles, with planes of few bits narrowed."""

    def __init__(self, tiles: Tiles, raw_width: int = 8, extra_width: int = 8) -> None:
        self._tiles = tiles._replace(raw=_narrow(tiles.raw, raw_width))
        if tiles.extra is not None:
            self._tiles = self._tiles._replace(extra=_narrow(tiles.extra, extra_width))
        self._widths, self._count = (raw_width, extra_width), len(tiles.raw)
        self.buffers = [buffer for buffer in self._tiles if buffer is not None]

    def tiles(self) -> Tiles:
        raw, extra = self._tiles[:2]
        extra = None if extra is None else _widen(extra, self._widths[1], self._count)
        return self._tiles._replace(raw=_widen(raw, self._widths[0], self._count), extra=extra)


class Tiled(OpaquePayload):
    """Its buffers belong to the stream that encoded it."""

    def __init__(self, values: Tensor, pack: Callable[[Tensor], Draft], unpack: Unpack, part: int) -> None:
        self._unpack, self._part, self.values_nbytes = unpack, part, values.nbytes
        self._dtype, self._device = values.dtype, values.device
        self._drafts = [pack(piece) for piece in values.split(part)]
        self._parts: list[_Part | Tensor] = [_Part(draft.tiles) for draft in self._drafts]
        self._listeners: list[Callable[[int], None]] = []
        self._stream = _current_stream(self._device)
        self._figures = torch.empty(len(self._drafts), 4, dtype=torch.int32, device="cpu", pin_memory=not values.is_cpu)
        for row, draft in zip(self._figures, self._drafts, strict=True):
            row.copy_(draft.figures, non_blocking=True)
        self.is_draft = True
        self._mark_written()
        with _lock:
            _drafted.append(weakref.ref(self))
        trim_drafts()

    @property
    def device_nbytes(self) -> int:
        """Waits for the sizes."""
        self.trim()
        return sum(buffer.untyped_storage().nbytes() for buffer in self._buffers())

    def when_sized(self, listener: Callable[[int], None]) -> None:
        with _lock:
            if self.is_draft:
                self._listeners.append(listener)
            else:
                listener(self.device_nbytes)

    def has_sizes(self) -> bool:
        return self._stream is None or bool(self._written.query())

    def trim(self) -> None:
        with _lock:
            if not self.is_draft:
                return
            if not self.has_sizes():
                self._written.synchronize()
            total = self.values_nbytes // self._dtype.itemsize
            counts = [min(self._part, total - start) for start in range(0, total, self._part)]
            with self._at_home():
                self._parts = list(map(self._trimmed, self._drafts, self._figures.tolist(), counts))
            self._drafts, self.is_draft = [], False
            del self._figures
            self._mark_written()
            while self._listeners:
                self._listeners.pop()(self.device_nbytes)

    def decode(self, out: Tensor) -> None:
        with _lock:
            trim_drafts()
            if (stream := _current_stream(self._device)) != self._stream:
                stream.wait_event(self._written)
                for buffer in self._buffers():
                    buffer.record_stream(stream)
            for part, piece in zip(self._parts, out.split(self._part), strict=True):
                if isinstance(part, Tensor):
                    piece.view(torch.int16).copy_(part)
                else:
                    self._unpack(part.tiles(), piece)

    def wide_tiles(self) -> Tiles | None:
        """For a kernel on the current stream that decodes fp32 itself, if all of it lies in one part with `extra`."""
        with _lock:
            trim_drafts()
            part, *others = self._parts
            if others or isinstance(part, Tensor) or _current_stream(self._device) != self._stream:
                return None
            return tiles if (tiles := part.tiles()).extra is not None else None

    def _trimmed(self, draft: Draft, figures: list[int], count: int) -> _Part | Tensor:
        nibble_count, far_count, largest_raw, uses_extra = figures
        starts, nibbles, far = draft.trim(nibble_count, far_count)
        tiles = draft.tiles._replace(starts=starts, nibbles=nibbles, far=far)
        if self._dtype == torch.float32 and not uses_extra:
            tiles = tiles._replace(extra=None)
        part = _Part(tiles, largest_raw.bit_length(), 3 if self._dtype == torch.float16 else 8)
        if sum(buffer.nbytes for buffer in part.buffers) < count * self._dtype.itemsize:
            return part
        # Noise, and a few values in a tile of padding, are smaller as they were.
        plain = torch.empty(count, dtype=self._dtype, device=self._device)
        self._unpack(tiles, plain)
        return plain.view(torch.int16)

    def _buffers(self) -> list[Tensor]:
        return [each for part in self._parts for each in ([part] if isinstance(part, Tensor) else part.buffers)]

    def _mark_written(self) -> None:
        self._written: Any = None if self._stream is None else self._stream.record_event()

    def _at_home(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.get_device_module(self._device).stream(self._stream)


def _digits(width: int, device: torch.device) -> Tensor:
    return constant(tuple(1 << width * place for place in range(8)), torch.int32, device)


def _narrow(plane: Tensor, width: int) -> Tensor:
    """Eight bytes of `width` bits each become `width` bytes. Masks have one bit, and zeros none."""
    if width > _WIDEST_NARROWED:
        return plane
    if not width:
        return plane.new_empty(0)
    words = (plane.view(-1, 8) * _digits(width, plane.device)).sum(1, dtype=torch.int32)
    return words.view(torch.uint8).view(-1, 4)[:, :width].contiguous()


def _widen(plane: Tensor, width: int, count: int) -> Tensor:
    if width > _WIDEST_NARROWED:
        return plane
    if not width:
        return plane.new_zeros(count, dtype=torch.int8).view(torch.uint8)
    words = plane.new_zeros(count // 8, 1, dtype=torch.int32)
    words.view(torch.uint8)[:, :width].copy_(plane)
    return words.floor_divide(_digits(width, plane.device)).bitwise_and_(2**width - 1).to(torch.uint8).view(-1)
