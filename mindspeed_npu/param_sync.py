"""Parameter sync with no copy: each bucket is gathered onto itself, and all gathers are in flight together."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu import observers
from mindspeed_npu.replicas import next_number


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
    Every chosen bucket is checked before the first is sent.
    """
    if which not in (None, "dense", "moe"):
        raise ValueError(f"which must be None, 'dense' or 'moe', not {which!r}")
    gathers = [] if which == "moe" else _plan("dense", dense, dense_group)
    if which != "dense":
        gathers += _plan("expert", expert, expert_group)
    calls = [] if which == "moe" else _announce("dense", dense, dense_group)
    if which != "dense":
        calls += _announce("expert", expert, expert_group)
    pending = [
        dist.all_gather_into_tensor(raw, raw.chunk(group.size())[group.rank()], group=group, async_op=True)
        for raw, group in gathers
    ]
    for work in pending:
        work.wait()
    for call in calls:
        observers.conclude(call, None)


def _announce(kind: str, buckets: Sequence[Tensor], group: ProcessGroup | None) -> list[observers.Call]:
    if not buckets or group is None or group.size() == 1:
        return []
    number = next_number(group, kind)
    return [observers.announce("sync_params", {"buckets": buckets, "kind": kind, "group": group, "number": number})]


def _plan(name: str, buckets: Sequence[Tensor], group: ProcessGroup | None) -> list[tuple[Tensor, ProcessGroup]]:
    """The buckets that have to travel, as bytes: every backend carries those, and none can alter them."""
    if not isinstance(buckets, Sequence) or not all(isinstance(bucket, Tensor) for bucket in buckets):
        raise TypeError(f"{name} must be a list of tensors")
    if not buckets:
        return []
    # None means the whole world to torch and no parallelism elsewhere in this package, so it is not guessed.
    needs_group = group is not None or (dist.is_initialized() and dist.get_world_size() > 1)
    if needs_group and not isinstance(group, ProcessGroup):
        raise ValueError(f"{name}_group must be a process group that this rank belongs to, not {group!r}")
    ranks = 1 if group is None else group.size()
    for index, bucket in enumerate(buckets):
        if bucket.dim() != 1 or not bucket.is_contiguous():
            layout = f"shape {tuple(bucket.shape)} and strides {bucket.stride()}"
            raise ValueError(f"{name}[{index}] must be flat and contiguous, but has {layout}")
        if len(bucket) % ranks:
            raise ValueError(f"{name}[{index}] has {len(bucket)} elements, which {ranks} ranks cannot share equally")
    if group is None or ranks == 1:
        return []
    return [(bucket.detach().view(torch.uint8), group) for bucket in buckets if len(bucket)]
