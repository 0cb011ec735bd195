"""MoE at expert DP 2 with reused masters: the layout in which stock Megatron's duplicate gather can corrupt weights.

While an optimizer updates, its buckets hold fp32 masters in place of weights, and a gather overwrites those.
"""

from dataclasses import replace
from unittest import mock

import pytest

from conformance import tolerances
from conformance.compare import Mismatch, assert_saving
from conformance.contract import contract
from conformance.meters import Collectives
from conformance.run import evidence
from conformance.training import Job, Layout, Model, Run
from conformance.training.comparison import Comparison

FLAGSHIP = Run(Layout(ep=2), Model(layers=1, experts=4), {"reuse_fp32_param": True}, microbatches=1)


def flagship(subject, sabotage=None):
    """Trains bit for bit as stock does, and returns the bytes that stock and it gather in a step."""
    job, stock = Job(subject, FLAGSHIP), Job(subject, replace(FLAGSHIP, options={}))
    assert job.optimizer.chained_optimizers[1].data_parallel_group.size() == 2
    if sabotage:
        sabotage(job)
    comparison = Comparison(job, stock, subject)
    for batch in range(3):
        comparison.step(batch)
    comparison.finish()
    evidence.current().losses = comparison.losses
    gathered = []
    for each in (stock, job):
        with Collectives() as meter:
            each.step()
        gathered.append(meter.gathered_bytes)
    return gathered


def judge(subject, ranks, task):
    for stock, ours in ranks.run(task):
        share = tolerances.SPLIT_SYNC_SHARE
        assert_saving(subject, "param-sync", "gathered bytes", baseline=stock, measured=ours, at_most=share)


@contract(("master-weights", "param-sync"), ranks=4)
def test_reused_masters_survive_at_expert_dp_2(subject, ranks):
    judge(subject, ranks, flagship)


def with_duplicate_gather(subject):
    with mock.patch("mindspeed_npu.megatron.param_sync.split_param_sync"):
        return flagship(subject)


@contract(("master-weights", "param-sync"), ranks=4, depth="default")
def test_the_flagship_fails_with_the_duplicate_gather(subject, ranks):
    # The planted waste is not a finding about the implementation.
    with mock.patch.object(evidence, "_current", evidence.Evidence()), pytest.raises(Mismatch, match="gathered bytes"):
        judge(subject, ranks, with_duplicate_gather)


def with_gather_of_merged_experts(subject):
    """Where both optimizers merge before either steps, as MindSpeed's do, this is what the duplicate gather meets."""

    def sabotage(job):
        (buckets,) = job.chunks[0].expert_parallel_bucket_groups
        experts = job.optimizer.chained_optimizers[1].optimizer
        experts.register_step_pre_hook(lambda *_: buckets.start_param_sync())

    with pytest.raises(Mismatch, match=r"step 1: masters of .*experts"):
        flagship(subject, sabotage)


@contract(("master-weights", "param-sync"), ranks=4, depth="default")
def test_the_flagship_sees_the_corruption_when_merged_experts_are_gathered(ranks):
    ranks.run(with_gather_of_merged_experts)
