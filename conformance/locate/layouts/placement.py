"""A part of a tensor, described by the global index of each of its positions."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from conformance.locate.points import Point


class Placement(NamedTuple):
    # Of the whole tensor, with 0 for the samples.
    shape: tuple[int, ...]
    # For each axis, the global index of each local position, on the host. None stands for 0, 1, 2...
    index: tuple[Tensor | None, ...]  # type: ignore[assignment]
    # The axis along which microbatches, data-parallel ranks and routed tokens add more, in an order that nobody knows.
    samples: int | None
    # Ranks with the same piece are replicas, and the whole is the sum of distinct pieces. Pieces that differ only after
    # "|" are parts of the same samples.
    piece: str
    # Whether the pieces overlap and add up, so that their squares do not.
    partial: bool = False
    # What makes it comparable: a data-parallel rank's gradients are yet to be averaged.
    scale: float = 1.0


class Piece(NamedTuple):
    point: Point
    values: Tensor
    # None if unknown.
    placement: Placement | None


class Cut(NamedTuple):
    """An axis is dealt to `size` ranks in equal runs, as by `torch.chunk`."""

    axis: int
    rank: int
    size: int
    # So many runs of the axis are each cut on their own, as a gated linear's two halves are.
    stripes: int = 1
    # The second stripe is dealt backwards, as in context parallelism.
    mirrored: bool = False


class Sharding(NamedTuple):
    cuts: tuple[Cut, ...] = ()
    samples: int | None = None
    # Which of the step's samples this rank has.
    data: str = ""
    # Which of several partial sums this is.
    addend: int | None = None
    scale: float = 1.0
    # An axis, and where its padding begins.
    padding: tuple[int, int] | None = None
    # Needed only where cuts are uneven.
    whole: tuple[int, ...] | None = None


def piece_of(point: Point, values: Tensor, sharding: Sharding | None) -> Piece:
    if sharding is None:
        return Piece(point, values, None)
    shape = tuple(0 if axis == sharding.samples else size for axis, size in enumerate(values.shape))
    placement = _placed(shape, sharding)
    if placement and sharding.padding:
        axis, end = sharding.padding
        index = placement.index[axis]
        values = values.narrow(axis, 0, min(end, shape[axis]) if index is None else len(index))
    return Piece(point, values, placement)


def within(piece: Piece, shape: tuple[int, ...], own: range, transposed: bool) -> Iterator[Piece]:
    """The boxes of a piece that hold `own`, a run of the elements of the `shape` that it is stored in."""
    assert piece.placement is not None
    for stored in _boxes(shape, own.start, own.stop):
        box = stored[::-1] if transposed else stored
        values = piece.values[tuple(slice(*ends) for ends in box)]
        if values.numel():
            ends = tuple((start, start + size) for (start, _), size in zip(box, values.shape, strict=True))
            yield Piece(piece.point, values, _narrowed(_ByIdentity(piece.placement), ends, own))


class _ByIdentity:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def __hash__(self) -> int:
        return id(self.placement)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.placement is self.placement


@lru_cache(4096)
def _narrowed(key: _ByIdentity, box: tuple[tuple[int, int], ...], own: range) -> Placement:
    whole = key.placement
    index = tuple(
        (None if ends == (0, size) else _count(*ends)) if along is None else along[slice(*ends)]
        for along, ends, size in zip(whole.index, box, whole.shape, strict=True)
    )
    return whole._replace(index=index, piece=f"{whole.piece} {own.start}:{own.stop}")


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, int], ...]]:
    """The end of one row, whole rows, and the beginning of another."""
    if start >= stop or not shape:
        yield from [()] * (start < stop)
        return
    width = torch.Size(shape[1:]).numel()
    first, last = -(-start // width), stop // width
    for row in sorted({start // width, last} - set(range(first, last)[:1])):
        inner = _boxes(shape[1:], max(start - row * width, 0), min(stop - row * width, width))
        yield from (((row, row + 1), *box) for box in inner)
    if first < last:
        yield (first, last), *((0, size) for size in shape[1:])


@lru_cache(4096)
def _placed(local: tuple[int, ...], sharding: Sharding) -> Placement | None:
    """Cached, since callers keep tables on the device for each index. None if the shape does not fit."""
    cuts = [cut._replace(axis=cut.axis % len(local)) for cut in sharding.cuts if cut.size > 1]
    shape, index = [], list[Tensor | None]()
    for axis, size in enumerate(local):
        own = [cut for cut in cuts if cut.axis == axis != sharding.samples]
        whole = sharding.whole[axis] if sharding.whole and own else size * torch.Size(c.size for c in own).numel()
        along = _count(0, whole) if own else None
        for cut in own:
            assert along is not None
            if cut.stripes > 1 and len(along) % (cut.stripes * cut.size):
                return None
            along = _share(along, cut)
        if along is not None and len(along) != size:
            return None
        if sharding.padding and sharding.padding[0] % len(local) == axis:
            whole = min(whole, sharding.padding[1])
            along = None if along is None else along[along < whole]
        shape.append(whole)
        index.append(along)
    others = [f"{cut.rank}/{cut.size}" for cut in cuts if cut.axis == sharding.samples]
    same = [f"{cut.rank}/{cut.size}" for cut in cuts if cut.axis != sharding.samples]
    same += [] if sharding.addend is None else [f"+{sharding.addend}"]
    piece = f"{' '.join([sharding.data, *others])}|{' '.join(same)}"
    return Placement(tuple(shape), tuple(index), sharding.samples, piece, sharding.addend is not None, sharding.scale)


def _share(along: Tensor, cut: Cut) -> Tensor:
    stripes = along.view(cut.stripes, len(along) // cut.stripes)
    length = -(-stripes.shape[1] // cut.size)
    ranks = (cut.rank, cut.size - 1 - cut.rank) if cut.mirrored else (cut.rank,) * cut.stripes
    return torch.cat([stripe[rank * length :][:length] for stripe, rank in zip(stripes, ranks, strict=True)])


def _count(start: int, stop: int) -> Tensor:
    return torch.arange(start, stop, device="cpu")
