"""Adam's moments, plain or compressed, updated a piece at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import accumulate, chain
from typing import Protocol, cast, runtime_checkable

import torch
from torch import Tensor

from mindspeed_npu.backends import codec
from mindspeed_npu.backends.codec.tiles import TILE
from mindspeed_npu.compression import (
    Compressed,
    SymbolTable,
    compress_with,
    decompress,
    decompress_into,
    is_refresh_step,
)
from mindspeed_npu.master_weights.movable import Movable
from mindspeed_npu.master_weights.pieces import ceil_div, pieces
from mindspeed_npu.master_weights.split import flat

MOMENTS = ("exp_avg", "exp_avg_sq")
# Moments drift by whole binades between scheduled refreshes. A piece that has grown by more than this is fitted anew.
# Only device bytes count: Ascend's host buffers come from a pool, and may be oversize.
_STALE_GROWTH = 1.005
_SMALL_VALUES, _NEGLIGIBLE_SHARE = 32768, 1 / 1024
# Of each moment in a shared piece. The vendor's codec takes multiples of this.
_ALIGNMENT = 64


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
            if not self._table.is_fitted or self.compressed.device_nbytes <= _STALE_GROWTH * self._fitted_nbytes:
                return
        self._fit(values)

    def _fit(self, values: Tensor) -> None:
        self._table.refresh()
        self.compressed = compress_with(values, self._table)
        self._fitted_nbytes: int = self.compressed.device_nbytes if self._table.is_fitted else 0


class CompressedMoment(Movable):
    """An fp32 tensor that is held compressed. It starts as zeros, which take no memory."""

    # A small one may lie in a piece with others, which spares launches.
    shared: _Piece | None = None
    place: slice

    def __init__(self, shape: torch.Size, device: torch.device, spans: list[slice]) -> None:
        self.shape, self.device, self.spans = shape, device, spans
        self._pieces: dict[int, _Piece] = {}

    @property
    def nbytes(self) -> int:
        if self.shared:
            return self.shared.compressed.nbytes * self.shape.numel() // self.shared.compressed.shape.numel()
        return sum(piece.compressed.nbytes for piece in self._pieces.values())

    @cached_property
    def coder(self) -> str:
        """The backend that would code a piece of this size."""
        return codec.encode.backend_for(self._new_piece(self.spans[0].stop))

    def read(self, span: slice) -> Tensor:
        """Decodes one of `spans`."""
        if self.shared:
            return decompress(self.shared.compressed)[self.place].clone()
        values = self._new_piece(span.stop - span.start)
        if span.start in self._pieces:
            return decompress_into(self._pieces[span.start].compressed, values)
        return values.zero_()

    def write(self, span: slice, values: Tensor) -> None:
        if self.shared:
            with _sharing([self]) as (view,):
                view.copy_(values)
        elif span.start in self._pieces:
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


@contextmanager
def opened(kinds: Sequence[Sequence[Moment]], span: slice | None) -> Iterator[list[list[Tensor]]]:
    """For each kind of moment, the flat values of some tensors of one form, in `span` or whole, to change in place."""
    plain, compressed = cast(Sequence[Sequence[Tensor]], kinds), cast(Sequence[Sequence[CompressedMoment]], kinds)
    first, count = kinds[0][0], len(kinds[0])
    if isinstance(first, Tensor):
        yield [[moment.view(-1)[span] if span else moment.view(-1) for moment in kind] for kind in plain]
    # The vendor's codec takes one launch, and has one table for a piece, which would suit no two tensors.
    elif span or first.coder == "ascend":
        yield (values := [[moment.read(span or moment.spans[0]) for moment in kind] for kind in compressed])
        for moment, changed in zip(chain(*compressed), chain(*values), strict=True):
            moment.write(span or moment.spans[0], changed)
    elif first.coder == "portable":
        with _sharing([*chain(*compressed)]) as views:
            yield [views[start : start + count] for start in range(0, len(views), count)]
    else:
        with ExitStack() as stack:
            yield [stack.enter_context(_sharing(kind)) for kind in compressed]


@contextmanager
def _sharing(moments: Sequence[CompressedMoment]) -> Iterator[list[Tensor]]:
    """Codes small moments as one piece from now on, unless they share one already."""
    piece, counts = moments[0].shared, [moment.shape.numel() for moment in moments]
    if any(moment.shared is not piece for moment in moments):
        piece = None
    if piece:
        values = decompress(piece.compressed)
        views = [values[moment.place] for moment in moments]
    else:
        *starts, total = _starts(counts, TILE if moments[0].coder == "triton" else _ALIGNMENT)
        places = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
        values = torch.zeros(total, dtype=torch.float32, device=moments[0].device)
        views = [values[place].copy_(each.read(each.spans[0])) for each, place in zip(moments, places, strict=True)]
    yield views
    if piece:
        piece.write(values)
    else:
        piece = _Piece(values)
        for moment, place in zip(moments, places, strict=True):
            moment.shared, moment.place, moment._pieces = piece, place, {}


def _starts(counts: Sequence[int], unit: int) -> list[int]:
    """And the end of the last."""
    return list(accumulate((ceil_div(count, unit) * unit for count in counts), initial=0))


def piece_holding(moments: Sequence[Moment], span: slice | None) -> _Piece | None:
    """The piece, if there is one, that holds just these values, in this order and each from the start of a tile."""
    first, compressed = moments[0], cast(Sequence[CompressedMoment], moments)
    if not isinstance(first, CompressedMoment):
        return None
    if span:
        return first._pieces.get(span.start)
    if not first.shared or any(moment.shared is not first.shared for moment in compressed):
        return None
    found = [*(moment.place.start for moment in compressed), first.shared.compressed.shape.numel()]
    return first.shared if found == _starts([moment.shape.numel() for moment in compressed], TILE) else None
