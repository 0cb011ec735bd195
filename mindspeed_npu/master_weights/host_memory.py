"""Tensors that rest in host memory, in pinned pieces that a device can copy while it computes."""

import weakref

import torch
from torch import Tensor

from mindspeed_npu.master_weights.moments import CompressedMoment
from mindspeed_npu.master_weights.movable import Movable
from mindspeed_npu.master_weights.pieces import LARGEST_PIECE, SMALLEST_PIECE, ceil_div


def host_pieces(count: int, most: int) -> list[slice]:
    """Cuts `count` elements into pieces of at most `most`, or `SMALLEST_PIECE` if that is more.

    All but a small last one are powers of two, to which torch rounds every pinned allocation up.
    """
    spans, start, most = [], 0, min(max(most, SMALLEST_PIECE), LARGEST_PIECE)
    while left := count - start:
        size = left if left < SMALLEST_PIECE else 1 << min(left, most).bit_length() - 1
        spans.append(slice(start, start + size))
        start += size
    return spans


class _StaysOnHost(Movable):
    """Wherever a script moves it."""

    def _resting_place(self, wanted: torch.device) -> torch.device:
        return self.device


class PinnedTensor(_StaysOnHost):
    """Starts as zeros, with one value for each `unit` elements of `shape`.

    It is no Tensor, which loading a torch optimizer would move to the device.
    """

    def __init__(
        self, shape: torch.Size, spans: list[slice], dtype: torch.dtype, device: torch.device, unit: int = 1
    ) -> None:
        self.shape, self.spans, self.device = shape, spans, torch.device("cpu")
        self._form = dtype, device, unit
        self._pieces = {s.start: _pinned(ceil_div(s.stop - s.start, unit), dtype, device).zero_() for s in spans}
        weakref.finalize(self, _unpin, self._pieces, device).atexit = False

    def read(self, span: slice) -> Tensor:
        """The piece itself."""
        return self._pieces[span.start]

    def write(self, span: slice, values: Tensor) -> None:
        if values is not self._pieces[span.start]:
            self._pieces[span.start].copy_(values)

    def _blank(self, device: torch.device) -> Movable:
        return PinnedTensor(self.shape, self.spans, *self._form)


class CompressedOnHost(_StaysOnHost, CompressedMoment):
    """Coded by the host, into ordinary memory of the exact size. Only a piece that travels is pinned.

    Ascend's codec would save no host memory: it pins room for the worst case.
    """

    def __init__(self, shape: torch.Size, spans: list[slice], device: torch.device) -> None:
        super().__init__(shape, torch.device("cpu"), spans)
        self._bound_for = device
        weakref.finalize(self, _unpin, {}, device).atexit = False

    def _blank(self, device: torch.device) -> Movable:
        return CompressedOnHost(self.shape, self.spans, self._bound_for)

    def _new_piece(self, count: int) -> Tensor:
        return _pinned(count, torch.float32, self._bound_for)


OnHost = PinnedTensor | CompressedOnHost


def _pinned(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")


def _unpin(pieces: dict[int, Tensor], device: torch.device) -> None:
    """torch would keep freed pinned memory from the system for good. An older torch_npu cannot be told otherwise."""
    pieces.clear()
    if device.type == "cuda":
        torch._C._host_emptyCache()
    elif empty_cache := getattr(torch.get_device_module(device), "host_empty_cache", None):
        empty_cache()
