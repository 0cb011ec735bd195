"""Parameter sync: every rank ends with every rank's shard of each bucket."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def sync_params(
    dense: Sequence[Tensor],
    expert: Sequence[Tensor],
    *,
    dense_group: ProcessGroup | None,
    expert_group: ProcessGroup | None,
    which: str | None = None,
) -> None:
    """All-gathers flat buckets in place: the `dense` ones, then the `expert` ones, each over its own group.

    A bucket is as many equal shards as its group has ranks, and rank r contributes shard r. `which` is "dense",
    "moe", or None for both. A group may be None where it has no buckets, or the job has only one process.
    """
    if which not in (None, "dense", "moe"):
        raise ValueError(f"which must be None, 'dense' or 'moe', not {which!r}")
    chosen = [("dense", dense, dense_group)] * (which != "moe") + [("expert", expert, expert_group)] * (
        which != "dense"
    )
    for name, buckets, group in chosen:
        _check(name, buckets, group)

    for _, buckets, group in chosen:
        for bucket in buckets:
            if group is not None and bucket.numel():
                # As bytes, because collectives do not carry every dtype.
                shards = bucket.detach().as_strided(bucket.shape, (1,)).view(torch.uint8).view(group.size(), -1)
                received = [torch.empty_like(shard) for shard in shards]
                dist.all_gather(received, shards[group.rank()].clone(), group=group)
                shards.copy_(torch.stack(received))


def _check(name: str, buckets: Sequence[Tensor], group: ProcessGroup | None) -> None:
    if not isinstance(buckets, Sequence) or not all(isinstance(bucket, Tensor) for bucket in buckets):
        raise TypeError(f"{name} must be a list of tensors")
    alone = group is None and not (dist.is_initialized() and dist.get_world_size() > 1)
    if buckets and not alone and not isinstance(group, ProcessGroup):
        raise ValueError(f"{name}_group must be a process group that this rank belongs to, not {group!r}")
    for bucket in buckets:
        if bucket.dim() != 1 or not bucket.is_contiguous():
            raise ValueError(f"each bucket of {name} must be flat and contiguous")
        if group is not None and len(bucket) % group.size():
            raise ValueError(f"a bucket of {name} has {len(bucket)} elements, not a multiple of {group.size()} ranks")
