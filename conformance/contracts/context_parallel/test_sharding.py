"""The ranks that share a sequence also share the optimizer's state, as data-parallel ranks do."""

from dataclasses import replace

import pytest
import torch.distributed as dist

from conformance.compare import Mismatch
from conformance.contract import contract
from conformance.contracts.master_weights.checkpoints import FILES
from conformance.contracts.param_sync.test_megatron import buckets_of
from conformance.contracts.training.test_resume import MOE, resume
from conformance.meters import Collectives
from conformance.training import Job, Layout, Model, Run, compare_with_stock

STATE = {"reuse_fp32_param": True, "compress_optimizer": True, "split_param_sync": True}
FEATURES = ("attention", "compression", "master-weights", "param-sync")


def shard_and_gather(subject):
    run = Run(Layout(cp=2, ep=2), Model(layers=1, experts=4), STATE, microbatches=1)
    compare_with_stock(subject, run, baseline={})
    job = Job(subject, run)
    job.forward_backward(0)
    with Collectives() as meter:
        job.step()
    kinds = buckets_of(job)
    gathers = [(kinds[call.address][0], len(call.ranks)) for call in meter.calls if call.address in kinds]
    if sorted(gathers) != [("dense", dist.get_world_size()), ("moe", dist.get_world_size() // 2)]:
        raise Mismatch(f"each bucket must be gathered once, from all who hold it, but these were: {gathers}")
    owned = [sum(part.values.numel() for part in job.state_parts(name).values()) for name in ("param", "exp_avg")]
    return owned, job.parameter_map.size


@contract(FEATURES, ranks=4, depth="default")
def test_masters_moments_and_gathers_span_data_and_context_parallelism(ranks):
    owned, (size, *_) = zip(*ranks.run(shard_and_gather), strict=True)
    # No element has two owners, so none is left to a replica.
    assert [sum(counts) for counts in zip(*owned, strict=True)] == [size, size]


@contract(FEATURES, ranks=2, depth="default")
@pytest.mark.parametrize(
    ("saved", "loaded", "form"),
    [
        (2, 1, FILES),
        (1, 2, "fully_reshardable"),
        pytest.param(1, 2, FILES, marks=pytest.mark.depth("deep")),
        pytest.param(2, 1, "dp_reshardable", marks=pytest.mark.depth("deep")),
        pytest.param(2, 2, "fully_reshardable", marks=pytest.mark.depth("deep")),
    ],
)
def test_a_checkpoint_crosses_between_sizes(ranks, saved, loaded, form, tmp_path):
    ranks.run(resume, replace(MOE, layout=Layout(cp=saved)), Layout(cp=loaded), form, tmp_path)
