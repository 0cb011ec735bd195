"""Megatron's split of a sequence: of 2 P equal chunks, rank r of P holds chunk r and then chunk 2 P - 1 - r.

An early chunk with a late one gives every rank the same work under a causal mask.
"""

import torch
import torch.distributed as dist
from torch import Tensor


def split(whole: Tensor, ranks: int) -> Tensor:
    """[S, ...] as every rank's share, [ranks, S / ranks, ...]."""
    early, late = whole.reshape(2, ranks, -1, *whole.shape[1:])
    return torch.cat([early, late.flip(0)], dim=1)


def join(shares: Tensor) -> Tensor:
    """The inverse of `split`."""
    early, late = shares.chunk(2, dim=1)
    return torch.cat([early, late.flip(0)]).flatten(0, 1)


def share_of(whole: Tensor, group: dist.ProcessGroup, dim: int = 0) -> Tensor:
    """This rank's part of a tensor whose axis `dim` is a whole sequence."""
    if whole.shape[dim] % (2 * group.size()):
        raise ValueError(f"a sequence of {whole.shape[dim]} tokens must be padded to a multiple of {2 * group.size()}")
    chunks = whole.chunk(2 * group.size(), dim)
    return torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]], dim)
