"""Each process group has a stream or threads of its own, so the end of one gather says nothing of another group's."""

import torch
import torch.distributed as dist

from conformance.compare import assert_identical
from conformance.contract import contract

# The longer gather is likely to end last, in whichever order they start.
SHARDS = ((2**20, 1), (1, 2**20))


def gather_over_two_groups(subject):
    rank, size, second = dist.get_rank(), dist.get_world_size(), dist.new_group()
    for shards in SHARDS:
        dense, expert = (subject.place(torch.full((size * shard,), float(rank))) for shard in shards)
        subject.impl.sync_params([dense], [expert], dense_group=dist.group.WORLD, expert_group=second)
        seen = dense.clone(), expert.clone()
        for name, bucket, shard in zip(("dense", "expert"), seen, shards, strict=True):
            assert_identical(f"{name}[0] on return", bucket, torch.arange(float(size)).repeat_interleave(shard))
    dist.destroy_process_group(second)


@contract("param-sync", "sync_params", ranks=2)
def test_the_gathers_of_both_groups_have_ended_on_return(ranks):
    ranks.run(gather_over_two_groups)
