"""The entries of Megatron's sharded state dicts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

# For each axis that is cut: the axis, this rank's piece, and the number of pieces.
Offsets = tuple[tuple[int, int, int], ...]
ReplicaId = int | tuple[int, ...]


class Sharded(Protocol):
    """`ShardedTensor` or `ShardedTensorFactory`."""

    key: str
    data: Tensor
    replica_id: ReplicaId
