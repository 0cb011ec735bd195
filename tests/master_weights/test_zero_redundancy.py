"""`MasterAdamW` inside ZeroRedundancyOptimizer, under DDP."""

import copy

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mindspeed_npu
import mindspeed_ref
from conformance.compare import assert_identical
from conformance.contracts.master_weights.test_adamw_sharded import SETTINGS, model_of


def partitioned(subject, package):
    """It writes a loaded state straight into the `state` of the optimizer that it wraps."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def train(model, optimizer, *steps):
        for step in steps:
            sum(layer(step) for layer in model).backward()
            optimizer.step()
            optimizer.zero_grad()

    def zero(model):
        return ZeroRedundancyOptimizer(
            model.parameters(), package.MasterAdamW, parameters_as_bucket_view=True, **options
        )

    # Its parameters must have one dtype.
    model, twin = (model_of(subject)[:4] for _ in range(2))
    options = {**SETTINGS, "compress_state": True}
    whole = package.MasterAdamW(twin.parameters(), **options)
    train(twin, whole, 0, 1, 2)
    replicas = [DistributedDataParallel(layer, gradient_as_bucket_view=True) for layer in model]
    train(replicas, optimizer := zero(model), 0, 1)
    for rank in range(dist.get_world_size()):
        optimizer.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(optimizer.state_dict())
    (optimizer := zero(model)).load_state_dict(saved)
    train(replicas, optimizer, 2)
    for index, (param, expected) in enumerate(zip(model.parameters(), twin.parameters(), strict=True)):
        assert_identical(f"weight {index}", param, expected)
        if param in optimizer.optim.state:
            assert_identical(f"master {index}", optimizer.optim.master(param), whole.master(expected))


def in_both_packages(subject):
    for package in (mindspeed_npu, mindspeed_ref):
        partitioned(subject, package)


@pytest.mark.ranks(2)
def test_it_trains_and_resumes_as_one_optimizer(ranks):
    ranks.run(in_both_packages)
