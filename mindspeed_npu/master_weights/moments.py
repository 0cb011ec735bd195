"""Adam's moments, plain or compressed, updated a piece at a time."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from mindspeed_npu.compression import Compressed, SymbolTable, compress_with, decompress_into, is_refresh_step
from mindspeed_npu.master_weights.movable import Movable
from mindspeed_npu.master_weights.pieces import pieces
from mindspeed_npu.master_weights.split import flat

MOMENTS = ("exp_avg", "exp_avg_sq")
# Moments drift by whole binades between scheduled refreshes. A piece that has grown by more than this is fitted anew.
# Only device bytes count: Ascend's host buffers come from a pool, and may be oversize.
_STALE_GROWTH = 1.005
_SMALL_VALUES, _NEGLIGIBLE_SHARE = 32768, 1 / 1024


class _Piece:
    """One piece's latest values, and the symbol statistics that are kept to spare a pass and a wait for the device."""

    compressed: Compressed

    def __init__(self, values: Tensor) -> None:
        self._table, self._num_writes = SymbolTable(), 1
        self._fit(values)

    def write(self, values: Tensor) -> None:
        self._num_writes += 1
        if not is_refresh_step(self._num_writes):
            self.compressed = compress_with(values, self._table)
            if self.compressed.device_nbytes <= _STALE_GROWTH * self._fitted_nbytes:
                return
        self._fit(values)

    def _fit(self, values: Tensor) -> None:
        self._table.refresh()
        self.compressed = compress_with(values, self._table)
        self._fitted_nbytes: int = self.compressed.device_nbytes


class CompressedMoment(Movable):
    """An fp32 tensor that is held compressed. It starts as zeros, which take no memory."""

    def __init__(self, shape: torch.Size, device: torch.device, spans: list[slice]) -> None:
        self.shape, self.device, self.spans = shape, device, spans
        self._pieces: dict[int, _Piece] = {}

    @property
    def nbytes(self) -> int:
        return sum(piece.compressed.nbytes for piece in self._pieces.values())

    def read(self, span: slice) -> Tensor:
        """Decodes one of `spans`."""
        values = self._new_piece(span.stop - span.start)
        if span.start in self._pieces:
            return decompress_into(self._pieces[span.start].compressed, values)
        return values.zero_()

    def write(self, span: slice, values: Tensor) -> None:
        if span.start in self._pieces:
            self._pieces[span.start].write(values)
        else:
            self._pieces[span.start] = _Piece(values)

    def _blank(self, device: torch.device) -> Movable:
        return CompressedMoment(self.shape, device, self.spans)

    def _new_piece(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.float32, device=self.device)


Moment = Tensor | CompressedMoment


@runtime_checkable
class InPieces(Protocol):
    """An fp32 tensor that is held in another form, and read a span at a time."""

    shape: torch.Size
    spans: list[slice]

    def read(self, span: slice) -> Tensor: ...


def is_worth_compressing(count: int, device: torch.device, among: int) -> bool:
    """On an accelerator, coding a norm's moments takes dozens of launches and two waits, and saves next to nothing."""
    return device.type == "cpu" or count >= _SMALL_VALUES or count > _NEGLIGIBLE_SHARE * among


def zero_moment(param: Tensor, compressed: bool, among: int = 0) -> Moment:
    if compressed and is_worth_compressing(param.numel(), param.device, among):
        return CompressedMoment(param.shape, param.device, pieces(param.numel(), among))
    return torch.zeros(param.shape, dtype=torch.float32, device=param.device)


def stored_moment(values: Tensor, device: torch.device, compressed: bool, among: int = 0) -> Moment:
    """A copy of `values` on `device`, in the form that it keeps between steps."""
    if not (compressed and is_worth_compressing(values.numel(), device, among)):
        return values.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    moment, values = CompressedMoment(values.shape, device, pieces(values.numel(), among)), flat(values)
    for span in moment.spans:
        moment.write(span, values[span].to(device))
    return moment


def plain_moment(moment: Tensor | InPieces, device: torch.device) -> Tensor:
    """A copy of `moment` on `device`, as an ordinary tensor."""
    if isinstance(moment, Tensor):
        return moment.detach().to(device, copy=True)
    values = torch.empty(moment.shape.numel(), dtype=torch.float32, device=device)
    for span in moment.spans:
        values[span] = moment.read(span)
    return values.view(moment.shape)


def moment_pieces(state: dict[str, Any], among: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields each span with both moments' flat values there, to be changed in place before the next is asked for."""
    first, second = (state[name] for name in MOMENTS)
    for span in pieces(first.numel(), among) if isinstance(first, Tensor) else first.spans:
        if isinstance(first, Tensor):
            yield span, first.view(-1)[span], second.view(-1)[span]
        else:
            first_values, second_values = first.read(span), second.read(span)
            yield span, first_values, second_values
            first.write(span, first_values)
            second.write(span, second_values)
