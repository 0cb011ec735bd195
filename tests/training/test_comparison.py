"""The comparison with stock fails when it should."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from conformance.compare import Mismatch, allowed_training_error, assert_identical
from conformance.job.ranks.suspects import inaccurate
from conformance.run import evidence
from conformance.training import Job, Layout, Model, Run
from conformance.training.comparison import Comparison
from conformance.training.formulas.fp8 import with_its_baseline
from conformance.training.routing import Routing

MOE = Model(layers=1, experts=4)
EXACT = Run(Layout(ep=2), MOE, {"split_param_sync": True}, microbatches=1)
ROUNDED = replace(EXACT, options={"fused_norm_linear": True})
BIASED = replace(ROUNDED, model=replace(MOE, bias=True, config={"qk_layernorm": True}))
BALANCING = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
BALANCED = replace(ROUNDED, model=replace(MOE, config=BALANCING))
QUANTIZED = replace(BIASED, options={"fp8_format": "hybrid", "fp8_recipe": "tensorwise"})


def parameter(job, part):
    return next(param for param, key in job.parameter_map.key_of.items() if part in key)


def scale_a_gradient(job):
    parameter(job, "linear_proj").register_hook(lambda gradient: gradient * 1.05)


def scale_the_routers_bias_gradient(job):
    parameter(job, "router.bias").register_hook(lambda gradient: gradient * 1.1)


def scale_a_short_norms_gradient(job):
    parameter(job, "q_layernorm").register_hook(lambda gradient: gradient * 1.25)


def drop_a_short_norms_gradient(job):
    parameter(job, "q_layernorm").register_hook(torch.zeros_like)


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


def hurry_the_expert_bias(job):
    job.config.moe_router_bias_update_rate *= 2


def catch(subject, run, fault, message):
    job, stock = with_its_baseline(subject, run)
    fault(job)
    comparison = Comparison(job, stock, subject)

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
        (BIASED, scale_the_routers_bias_gradient, "gradient of .*router.bias"),
        (BIASED, scale_a_short_norms_gradient, "gradient of .*q_layernorm"),
        (QUANTIZED, drop_a_short_norms_gradient, "gradient of .*q_layernorm"),
        (EXACT, change_the_learning_rate, "masters of"),
        (ROUNDED, change_the_learning_rate, "update of"),
        (ROUNDED, miscount_the_norm, "gradient norm"),
        (EXACT, skip_the_gather, "replicas differ"),
        (EXACT, keep_the_old_weights, "last weights of .*experts"),
        (ROUNDED, shift_the_logits, "router logits"),
        (BALANCED, hurry_the_expert_bias, "update of .*expert_bias"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_caught(ranks, run, fault, message):
    ranks.run(catch, run, fault, message)


def beside_a_lucky_stock(subject):
    """On four values, chance often leaves stock with next to no error."""
    job, stock = with_its_baseline(subject, QUANTIZED)
    comparison, measured = Comparison(job, stock, subject), stock.gradients

    def lucky():
        whole, exact = measured(), comparison._oracle.gradients()
        key = stock.parameter_map.key_of[parameter(stock, "router.bias")]
        stock.parameter_map.by_key(whole)[key].copy_(stock.parameter_map.by_key(exact)[key])
        return whole

    with mock.patch.object(stock, "gradients", lucky), mock.patch.object(evidence, "_current", evidence.Evidence()):
        comparison.step(0)
        return evidence.current().share_by_rule["training gradient"]


@pytest.mark.ranks(2)
@pytest.mark.depth("default")
def test_stocks_luck_with_a_routers_bias_raises_no_alarm(ranks):
    assert all(0 < share < 1 for share in ranks.run(beside_a_lucky_stock))


@pytest.mark.parametrize("elements", [8, 16, 24, 32, 64])
def test_chance_raises_no_alarm_on_a_short_tensor(elements):
    ours, stock = torch.randn(2, 5000, elements, generator=torch.Generator().manual_seed(elements)) / 100
    exact = torch.ones(elements)
    allowed = torch.tensor([allowed_training_error(exact + errors, exact, torch.bfloat16) for errors in stock])
    assert (ours.square().mean(1).sqrt() < allowed).all()


@pytest.mark.parametrize("elements", [1, 2, 4, 8, 16, 32])
def test_no_tensor_is_so_short_that_half_of_it_may_be_missing(elements):
    exact = torch.ones(elements)
    assert allowed_training_error(exact * 1.1, exact, torch.bfloat16) < 0.5


@pytest.mark.parametrize("elements", [1, 4, 16])
def test_a_short_part_of_a_failed_gradient_is_still_a_suspect(elements):
    exact = torch.ones(elements)
    assert inaccurate(torch.bfloat16)(exact * 1.04, exact * 1.01, exact) > 1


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
