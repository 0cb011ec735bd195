"""Reads DTensors, without importing them into a process that has none."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from conformance.locate.layouts.placement import Cut, Sharding
from conformance.locate.names import is_a

# A DTensor, or the DTensorSpec of one.
Spec = Any


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and is_a(tensor, "DTensor")


def mesh_dims(tensor: Spec) -> int:
    return len(tensor.placements) if is_dtensor(tensor) else 0


def local(tensor: Tensor) -> Tensor:
    """A plain tensor. One that a collective is still writing is waited for, on its stream."""
    if type(tensor) is Tensor:
        return tensor
    inner: Any = tensor
    inner = inner._local_tensor if is_a(inner, "DTensor") else inner
    plain: Tensor = inner.trigger_wait() if is_a(inner, "AsyncCollectiveTensor") else inner
    return plain


def spec_of(tensor: Tensor) -> Spec | None:
    """Of a DTensor, or of the one whose `to_local()` this is."""
    return tensor if is_dtensor(tensor) else getattr(tensor.grad_fn, "dtensor_spec", None)


def sharding(spec: Spec) -> Sharding | None:
    mesh, placements = spec.device_mesh, spec.placements
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    cuts, late, addend, scale = [], [], None, 1.0
    for dim, placement in enumerate(placements):
        rank, size = coordinate[dim], mesh.size(dim)
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg") or hasattr(placement, "norm_type"):
                return None
            addend, scale = (addend or 0) * size + rank, scale / (size if placement.reduce_op == "avg" else 1)
        elif not placement.is_replicate():
            # FSDP cuts what tensor parallelism, which is later in the mesh, has left.
            stripes = getattr(placement, "split_factor", 1)
            if stripes > 1 and any(getattr(each, "dim", None) == placement.dim for each in placements[dim + 1 :]):
                late.append(Cut(placement.dim, rank, size))
            else:
                cuts.append(Cut(placement.dim, rank, size, stripes))
    return Sharding((*cuts, *late), addend=addend, scale=scale, whole=tuple(spec.shape))


def coordinates(parameter: Spec, is_fsdp: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """This rank and the number of ranks, in data and in tensor parallelism. FSDP replicates first, then shards."""
    mesh, sharded = parameter.device_mesh, [not each.is_replicate() for each in parameter.placements]
    first = [*sharded, True].index(True) + 1 if is_fsdp else 0
    coordinate, sizes = mesh.get_coordinate(), mesh.shape
    return _flat(coordinate[:first], sizes[:first]), _flat(coordinate[first:], sizes[first:])


def _flat(coordinate: Sequence[int], sizes: Sequence[int]) -> tuple[int, int]:
    return sum(rank * math.prod(sizes[dim + 1 :]) for dim, rank in enumerate(coordinate)), math.prod(sizes)
