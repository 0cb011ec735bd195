"""Files that one rank writes and all read."""

import os
from collections.abc import Callable
from copy import copy

import torch
import torch.distributed as dist

from mindspeed_npu.megatron.patching import instead
from mindspeed_npu.megatron.protocols.data import DatasetBuilder


def on_each_node(task: Callable[[], object], what: str) -> None:
    """Runs `task` on rank 0 and then on the other nodes' first ranks, while all wait. If it fails, all raise.

    `task` must leave alone what is there already. Then nodes that share storage never write the same file.
    """
    if not dist.is_initialized():
        task()
        return
    rank = dist.get_rank()
    for has_turn in (rank == 0, rank != 0 and os.environ.get("LOCAL_RANK") == "0"):
        failed = rank if has_turn else -1
        try:
            if has_turn:
                task()
            failed = -1
        finally:
            failed = _largest(failed)
        if failed >= 0:
            raise RuntimeError(f"rank {failed} could not {what}: its error says why")


def differs_by_rank(count: int) -> bool:
    return dist.is_initialized() and _largest(count) != -_largest(-count)


def _largest(own: int) -> int:
    value = torch.tensor([own], dtype=torch.int32, device=torch.cuda.current_device())
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return int(value)


def build_indexes(builder: DatasetBuilder, build: Callable[[DatasetBuilder], object]) -> None:
    """Fills each node's cache. Megatron's datasets write theirs only where they take themselves for rank 0."""

    def build_alone() -> None:
        alone = copy(builder)
        alone.is_built_on_rank = lambda: True
        with instead(dist, is_initialized=lambda: False, get_rank=lambda group=None: 0):
            build(alone)

    on_each_node(build_alone, "build the datasets' indexes")
