"""Reduces a tensor, on its device and without waiting for it, to sums that add up over shards and microbatches.

A tensor is a matrix whose columns are its last axis. Each element is multiplied by a random sign of its column and one
of its row, and added to one of a few projections of bucket `row % BUCKETS`, which also sums the squares. The signs
depend on the indices alone, so the difference of two tensors' projections is the projection of their difference.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.locate import Placement
from conformance.recording.frames import BUCKETS, PROJECTIONS
from conformance.recording.signs import LANES, PERIOD, Geometry, geometry, row_signs

# Small residues have exact sums, in which one changed token shows.
_MODULUS = 1021
# Elements widened to fp32 at once: what a core's cache holds, or what is worth a launch.
_HOST_CHUNK, _DEVICE_CHUNK = 2**18, 2**25
# A longer vector is cut into rows, since each row takes 20 numbers on its way.
_LONGEST_VECTOR, _ROW_LENGTH = 2**16, 1024
_GROUPS = LANES // PROJECTIONS
_COMPILED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Tables(NamedTuple):
    # [_GROUPS x (PROJECTIONS + 1), columns], with zeros in the place of the squares.
    columns: Tensor
    # The first and last position, and those of all rows between them, if other ranks have some of those.
    start: int
    stop: int
    offsets: Tensor | None


class Fingerprinter:
    """Results are [2, PROJECTIONS + 1, BUCKETS]: by this rank's own rows, and by position in the whole tensor."""

    def __init__(self, compiled: bool = True) -> None:
        self._compiled = compiled
        self._geometry = lru_cache(4096)(geometry)
        self._tables = lru_cache(4096)(_tables)
        self._row_signs = cache(_row_table)

    def of_activation(self, values: Tensor, placement: Placement | None, microbatch: int) -> Tensor:
        """The second half has no sign along the samples, since users deal those to ranks in any order."""
        values = _plain(values)
        if placement is None:
            values = values.reshape(-1, values.shape[-1] if values.dim() > 1 else 1)
            placement = Placement((0, values.shape[1]), (None, None), 0, "")
        is_vector = values.dim() < 2 or placement.samples == values.dim() - 1
        return self._of(values, placement, values.dim() - (not is_vector), microbatch * BUCKETS)

    def of_parameter(self, values: Tensor, placement: Placement) -> Tensor:
        """The first half is 0."""
        values, whole = _plain(values), placement.shape
        if len(whole) == 1 and whole[0] > _LONGEST_VECTOR:
            values, placement = _as_matrix(values, placement)
            whole = placement.shape
        # A convolution's rows are its filters.
        rows = len(whole) if len(whole) < 2 else 1 if whole[-1] < LANES else len(whole) - 1
        return self._of(values, placement, rows, None)

    def _of(self, values: Tensor, placement: Placement, row_axes: int, start: int | None) -> Tensor:
        axis = placement.samples
        sizes = tuple(values.shape) if axis is None else (*values.shape[:axis], 0, *values.shape[axis + 1 :])
        where = self._geometry(sizes, placement.shape, placement.index, axis, row_axes)
        if self._compiled and where.is_lane_by_lane and _is_plain_memory(values):
            return _kernel()(values, where, start)
        tables = self._tables(where.signs, where.lanes, where.positions, values.device)
        rows = _project(values.reshape(-1, len(where.signs)), tables.columns)
        summed = rows if axis is None else rows.view(len(rows), -1, values.shape[axis], where.inner).sum(2).flatten(1)
        if tables.offsets is not None:
            summed = summed.new_zeros(len(rows), tables.stop - tables.start).index_copy_(1, tables.offsets, summed)
        if where.is_one_row:
            whole = pad((summed * self._row_signs(rows.device)[:, :1]).view(_GROUPS, -1).T, (0, BUCKETS - _GROUPS))
        else:
            whole = self._bucket(summed, tables.start)
        return (
            pad(whole[None], (0, 0, 0, 0, 1, 0)) if start is None else torch.stack([self._bucket(rows, start), whole])
        )

    def _bucket(self, rows: Tensor, start: int) -> Tensor:
        before, after = start % BUCKETS, -(start + rows.shape[1]) % BUCKETS
        rows = pad(rows, (before, after)) if before or after else rows
        signs = self._row_signs(rows.device)[:, (start - before) % PERIOD :]
        # Not index_add, whose order of summation changes from run to run on a card.
        sums = [
            (part * signs[:, : part.shape[1]]).view(_GROUPS, PROJECTIONS + 1, -1, BUCKETS).sum((0, 2))
            for part in rows.split(PERIOD, 1)
        ]
        return torch.stack(sums).sum(0) if len(sums) > 1 else sums[0]


@cache
def _kernel() -> Callable[[Tensor, Geometry, int | None], Tensor]:
    """It loads numba, which a run on a card does without."""
    from conformance.recording.compiled import fingerprint

    return fingerprint


def _project(matrix: Tensor, columns: Tensor) -> Tensor:
    parts = []
    for chunk in matrix.split(max((_HOST_CHUNK if matrix.is_cpu else _DEVICE_CHUNK) // matrix.shape[1], LANES)):
        wide = (chunk if chunk.is_floating_point() else chunk.long().remainder(_MODULUS)).float()
        parts.append(columns @ wide.T)
        parts[-1][PROJECTIONS :: PROJECTIONS + 1] = torch.linalg.vector_norm(wide, dim=1).square()
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _plain(values: Tensor) -> Tensor:
    dense = values.detach() if values.layout == torch.strided else values.detach().to_dense()
    return dense.real + dense.imag if dense.is_complex() else dense


def _is_plain_memory(values: Tensor) -> bool:
    return values.is_cpu and type(values) is Tensor and values.dtype in _COMPILED_DTYPES


def _as_matrix(vector: Tensor, placement: Placement) -> tuple[Tensor, Placement]:
    """The whole vector, with zeros for other ranks' parts."""
    (length,), (index,) = placement.shape, placement.index
    rows = -(-length // _ROW_LENGTH)
    if index is not None:
        vector = vector.new_zeros(length).index_copy_(0, _upload(index, vector.device), vector)
    matrix = pad(vector, (0, rows * _ROW_LENGTH - len(vector))).view(rows, _ROW_LENGTH)
    return matrix, placement._replace(shape=(rows, _ROW_LENGTH), index=(None, None))


def _tables(signs: Tensor, lanes: Tensor, positions: Tensor, device: torch.device) -> _Tables:
    columns = signs.new_zeros(LANES, len(signs)).scatter_(0, lanes[None], signs[None])
    start, has_gaps = int(positions.min()), not (positions.diff() == 1).all()
    offsets = _upload(positions - start, device) if has_gaps else None
    return _Tables(_upload(_with_squares(columns, 0.0), device), start, int(positions.max()) + 1, offsets)


def _row_table(device: torch.device) -> Tensor:
    """Twice, so that any period is one slice. Each group takes its share of the squares."""
    return _upload(_with_squares(row_signs().T, 1 / _GROUPS).repeat(1, 2), device)


def _with_squares(lanes: Tensor, value: float) -> Tensor:
    return pad(lanes.unflatten(0, (_GROUPS, PROJECTIONS)), (0, 0, 0, 1), value=value).flatten(0, 1)


def _upload(table: Tensor, device: torch.device) -> Tensor:
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)
