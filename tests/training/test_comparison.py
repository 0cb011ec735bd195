"""The comparison with stock fails when it should."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from conformance import evidence
from conformance.compare import Mismatch, assert_identical
from conformance.training import Job, Layout, Model, Run
from conformance.training.comparison import Comparison
from conformance.training.routing import Routing

MOE = Model(layers=1, experts=4)
EXACT = Run(Layout(ep=2), MOE, {"split_param_sync": True}, microbatches=1)
ROUNDED = replace(EXACT, options={"fused_norm_linear": True})


def parameter(job, part):
    return next(param for param, key in job.atlas.key_of.items() if part in key)


def scale_a_gradient(job):
    parameter(job, "linear_proj").register_hook(lambda gradient: gradient * 1.05)


def drop_an_experts_gradient(job):
    parameter(job, "experts.linear_fc2").register_hook(torch.zeros_like)


def change_the_learning_rate(job):
    job.optimizer.param_groups[-1]["lr"] *= 1.001


def miscount_the_norm(job):
    norm = job.optimizer.get_grad_norm
    job.optimizer.get_grad_norm = lambda: norm() * 0.99


def skip_the_gather(job):
    job.chunks[0].start_param_sync = lambda: None


def keep_the_old_weights(job):
    job.optimizer.chained_optimizers[1]._copy_main_params_to_model_params = lambda: None


def shift_the_logits(job):
    router = job.models[0].decoder.layers[0].mlp.router
    gating = router.gating
    router.gating = lambda tokens: gating(tokens) + 0.05 * dist.get_rank()


def catch(subject, run, fault, message):
    job = Job(subject, run)
    fault(job)
    comparison = Comparison(job, Job(subject, replace(run, options={})), subject)

    def train():
        comparison.step(0)
        comparison.finish()

    with mock.patch.object(evidence, "_current", evidence.Evidence()), pytest.raises(Mismatch, match=message):
        train()


@pytest.mark.ranks(2)
@pytest.mark.depth("default")
@pytest.mark.parametrize(
    ("run", "fault", "message"),
    [
        (EXACT, scale_a_gradient, "gradient of .*linear_proj"),
        (ROUNDED, scale_a_gradient, "gradient of .*linear_proj"),
        (ROUNDED, drop_an_experts_gradient, "gradient of .*experts.linear_fc2"),
        (EXACT, change_the_learning_rate, "masters of"),
        (ROUNDED, change_the_learning_rate, "update of"),
        (ROUNDED, miscount_the_norm, "gradient norm"),
        (EXACT, skip_the_gather, "replicas differ"),
        (EXACT, keep_the_old_weights, "last weights of .*experts"),
        (ROUNDED, shift_the_logits, "router logits"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_caught(ranks, run, fault, message):
    ranks.run(catch, run, fault, message)


def first_weights(subject):
    model = Model(experts=4)
    runs = [Run(layout, model) for layout in (Layout(), Layout(tp=2), Layout(pp=2), Layout(ep=2))]
    runs.append(Run(Layout(tp=2), model, {"fused_norm_linear": True, "moe_grouped_gemm": True}))
    first, *others = (Job(subject, run).weights() for run in runs)
    assert first.count_nonzero() == len(first)
    for other in others:
        assert_identical("weights", other, first)


@pytest.mark.ranks(2)
def test_the_whole_model_is_the_same_in_every_layout(ranks):
    ranks.run(first_weights)


def replay(subject):
    leader, follower = (Job(subject, replace(EXACT, seed=seed)) for seed in (0, 1))
    recorded = Routing()
    replayed, counts = Routing(recorded), []
    for job, routing in ((leader, recorded), (follower, replayed)):
        experts = job.models[0].decoder.layers[0].mlp.experts
        experts.register_forward_pre_hook(lambda _, arguments: counts.append(arguments[1].tolist()))
        with routing.following(job):
            job.forward_backward(0)
    assert counts[0] == counts[1]
    assert recorded.flips == 0 < replayed.flips <= dist.get_world_size() * leader.run.model.sequence


@pytest.mark.ranks(2)
def test_replayed_routing_sends_the_same_tokens_and_counts_the_flips(ranks):
    ranks.run(replay)


def weights_under(subject, seed):
    return Job(replace(subject, settings=replace(subject.settings, seed=seed)), EXACT).weights()


@pytest.mark.ranks(2)
def test_the_gates_seed_reaches_training(ranks):
    first, again, other = (ranks.run(weights_under, seed)[0] for seed in (1, 1, -1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
