"""`sync_params` as a training loop calls it: many buckets of one buffer, which every step writes anew."""

import torch
import torch.distributed as dist

from conformance.compare import assert_identical
from conformance.contract import contract

SHARDS = (3, 3, 1, *range(2, 33))


def sync_every_step(subject):
    rank, world = dist.get_rank(), dist.group.WORLD
    sizes = [shard * world.size() for shard in SHARDS]
    owners = torch.cat([torch.arange(world.size()).repeat_interleave(shard) for shard in SHARDS])
    buffer = subject.place(torch.zeros(len(owners)))
    *dense, expert = buffer.split(sizes)
    for step in range(3):
        updated = torch.arange(len(owners)) * 4.0 + step
        # As Megatron's optimizer writes weights: neither the address nor the version changes.
        buffer.data.copy_(torch.where(owners == rank, updated, -1.0))
        subject.impl.sync_params(dense, [expert], dense_group=world, expert_group=world)
        assert_identical(f"the buffer at step {step + 1}", buffer, updated)


@contract("param-sync", "sync_params", ranks=2)
def test_every_step_gathers_the_new_weights(ranks):
    ranks.run(sync_every_step)
