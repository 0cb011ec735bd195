"""Reduces a tensor, on its device and without waiting for it, to sums that add up over shards and microbatches.

A tensor is a matrix whose columns are its last axis. Each row is projected on `PROBES` vectors of random signs, and
each result gets a random sign of its row. Row i then falls into bucket i % `BUCKETS`, which also sums its squares.
A sign depends on the index alone, so the difference of two fingerprints is the fingerprint of the difference.
"""

import hashlib
import math
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.locate import Placement
from conformance.recording.frames import BUCKETS, PROBES

Index = tuple[Tensor | None, ...]

# Signs repeat after this many indices. No power of two, so that swapped samples or heads do not keep theirs.
_PERIOD = 127 * BUCKETS
# Small residues have exact sums, in which one changed token shows.
_MODULUS = 1021
# Elements widened to fp32 at once: what a core's cache holds, or what is worth a launch.
_HOST_CHUNK, _DEVICE_CHUNK = 2**18, 2**25
# A longer vector is cut into rows, since each row takes PROBES + 1 numbers on its way.
_LONGEST_VECTOR, _ROW_LENGTH = 2**16, 1024


class Fingerprinter:
    """Results are [2, PROBES + 1, BUCKETS]: by this rank's own rows, and by position in the whole tensor."""

    def __init__(self) -> None:
        self._row_signs = cache(_row_signs)
        self._column_signs = lru_cache(1024)(_column_signs)
        self._positions = lru_cache(4096)(_positions)

    def of_activation(self, values: Tensor, placement: Placement | None, microbatch: int) -> Tensor:
        """The second half has no sign along the samples, since users deal those to ranks in any order."""
        values = _plain(values)
        index = placement.index if placement else (None,) * values.dim()
        samples = placement.samples if placement else None
        if values.dim() < 2 or samples == values.dim() - 1:
            values, index = values.unsqueeze(-1), (*index, None)
        rows = self._project(values, index, 1)
        own = self._bucket(rows, microbatch * BUCKETS)
        if placement is None:
            return torch.stack([own, torch.zeros_like(own)])
        axes = [axis for axis in range(values.dim() - 1) if axis != samples]
        if samples is not None:
            rows = rows.view(-1, *values.shape[:-1]).sum(1 + samples).view(PROBES + 1, -1)
        return torch.stack([own, self._bucket(*self._spread(rows, values.shape, placement, axes))])

    def of_parameter(self, values: Tensor, placement: Placement) -> Tensor:
        """The first half is 0."""
        values, whole, index = _plain(values), placement.shape, placement.index
        if len(whole) == 1 and whole[0] > _LONGEST_VECTOR:
            flat, start = self._spread(values, values.shape, placement, [0])
            matrix = pad(flat, (start % _ROW_LENGTH, -(start + len(flat)) % _ROW_LENGTH)).view(-1, _ROW_LENGTH)
            rows, start = self._project(matrix, (None, None), 1), start // _ROW_LENGTH
        else:
            # A convolution's rows are its filters.
            columns = 0 if len(whole) < 2 else len(whole) - 1 if whole[-1] < PROBES else 1
            rows = self._project(values, index, columns, whole)
            rows, start = self._spread(rows, values.shape, placement, list(range(len(whole) - columns)))
        return pad(self._bucket(rows, start)[None], (0, 0, 0, 0, 1, 0))

    def _project(self, values: Tensor, index: Index, column_axes: int, whole: tuple[int, ...] = ()) -> Tensor:
        """[PROBES + 1, rows]: each row's projections, and its sum of squares."""
        first = values.dim() - column_axes
        signs = self._column_signs(values.device, values.shape[first:], index[first:], whole[first + 1 :])
        matrix = values.reshape(-1, signs.shape[1])
        limit = _HOST_CHUNK if values.is_cpu else _DEVICE_CHUNK
        parts = []
        for chunk in matrix.split(max(limit // signs.shape[1], PROBES)) if matrix.numel() > limit else [matrix]:
            wide = (chunk if chunk.is_floating_point() else chunk.long().remainder(_MODULUS)).float()
            parts.append(torch.cat([signs @ wide.T, torch.linalg.vector_norm(wide, dim=1).square()[None]]))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _spread(self, rows: Tensor, shape: torch.Size, placement: Placement, axes: list[int]) -> tuple[Tensor, int]:
        """Puts zeros where other ranks' rows lie between these. Also returns the index of the first in the whole."""
        index = tuple(placement.index[axis] for axis in axes)
        if all(each is None for each in index):
            return rows, 0
        sizes, whole = (tuple(of[axis] for axis in axes) for of in (shape, placement.shape))
        start, length, offsets = self._positions(rows.device, sizes, index, whole[1:])
        if offsets is not None:
            rows = rows.new_zeros(*rows.shape[:-1], length).index_copy_(-1, offsets, rows)
        return rows, start

    def _bucket(self, rows: Tensor, start: int) -> Tensor:
        before, after = start % BUCKETS, -(start + rows.shape[1]) % BUCKETS
        rows = pad(rows, (before, after)) if before or after else rows
        signs = self._row_signs(rows.device)[:, (start - before) % _PERIOD :]
        parts = rows.split(_PERIOD, 1) if rows.shape[1] > _PERIOD else [rows]
        # Not index_add, whose order of summation changes from run to run on a card.
        sums = [(part * signs[:, : part.shape[1]]).view(PROBES + 1, -1, BUCKETS).sum(1) for part in parts]
        return torch.stack(sums).sum(0) if len(sums) > 1 else sums[0]


def _plain(values: Tensor) -> Tensor:
    dense = values if values.layout == torch.strided else values.to_dense()
    return dense.real + dense.imag if dense.is_complex() else dense


@cache
def _signs(name: str) -> Tensor:
    """From a hash, so that no release of a library changes them, and no generator of the user's advances."""
    digest = hashlib.shake_256(name.encode()).digest(PROBES * _PERIOD // 8)
    bits = np.unpackbits(np.frombuffer(digest, np.uint8)).reshape(PROBES, _PERIOD)
    return torch.from_numpy(1 - 2 * bits.astype(np.float32))


def _row_signs(device: torch.device) -> Tensor:
    return _upload(pad(_signs("rows"), (0, 0, 0, 1), value=1.0).repeat(1, 2), device)


def _column_signs(device: torch.device, sizes: tuple[int, ...], index: Index, inner: tuple[int, ...]) -> Tensor:
    return _upload(_signs("columns")[:, _flat(sizes, index, inner) % _PERIOD].contiguous(), device)


def _positions(
    device: torch.device, sizes: tuple[int, ...], index: Index, inner: tuple[int, ...]
) -> tuple[int, int, Tensor | None]:
    flat = _flat(sizes, index, inner)
    start = int(flat.min())
    return start, int(flat.max()) + 1 - start, None if (flat.diff() == 1).all() else _upload(flat - start, device)


def _flat(sizes: tuple[int, ...], index: Index, inner: tuple[int, ...]) -> Tensor:
    """Positions in a whole whose axes after the first have the lengths `inner`."""
    flat = torch.zeros(1, dtype=torch.int64, device="cpu")
    for axis, (size, own) in enumerate(zip(sizes, index, strict=True)):
        along = torch.arange(size, device="cpu") if own is None else own
        flat = (flat[:, None] + along * math.prod(inner[axis:])).flatten()
    return flat


def _upload(table: Tensor, device: torch.device) -> Tensor:
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)
