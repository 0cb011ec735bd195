"""A DTensor is updated through this rank's shard. Any other tensor is its own shard."""

from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_distributed(value: object) -> TypeGuard["DTensor"]:
    # Importing the class would slow the start of every process.
    return hasattr(value, "placements")


def shard_of(tensor: Tensor) -> Tensor:
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        shard = tensor.to_local()
    # The result of a collective may still be on its way.
    return shard.wait() if hasattr(shard, "wait") else shard


def shard_for(param: Tensor, tensor: Tensor) -> Tensor:
    """The part of `tensor` that lies over this rank's shard of `param`. Communicates if their placements differ."""
    if not is_distributed(param):
        return tensor
    if not is_distributed(tensor):
        from torch.distributed.tensor import distribute_tensor

        return shard_of(distribute_tensor(tensor.detach(), param.device_mesh, param.placements, src_data_rank=None))
    if tensor.placements != param.placements:
        tensor = tensor.redistribute(param.device_mesh, param.placements)
    return shard_of(tensor)


def spread_like(param: Tensor, shard: Tensor) -> Tensor:
    """Undoes `shard_of`. Unlike `DTensor.from_local`, it leaves a shard that is offloaded on the host."""
    if not is_distributed(param):
        return shard
    whole = torch.empty_like(param.detach(), dtype=shard.dtype, memory_format=torch.contiguous_format)
    shard_of(whole).copy_(shard)
    return whole
