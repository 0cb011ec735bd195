"""Each router against `mindspeed_ref.router`."""

from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.router.recipes import (
    FIXED,
    LEVELS,
    LONGCAT,
    NORM,
    QWEN3_NEXT,
    RECIPES,
    SCALE,
    TYPE,
    V2,
    V2_LITE,
    V3,
    Recipe,
)
from conformance.training import Job, Layout, versions
from conformance.training.formulas.router import Formula, assert_close, check, unscaled_losses
from mindspeed_npu.megatron.features import Options
from mindspeed_ref import router as reference

TYPES = ("aux_loss", "seq_aux_loss", "none", "softmax_topk", "pai_megatron_aux_loss", "group_limited_greedy")


@st.composite
def recipes(draw):
    kind, topk = draw(st.sampled_from(TYPES)), draw(st.integers(1, 4))
    config = {
        TYPE: kind,
        SCALE: draw(st.sampled_from([None, 2.5])),
        "moe_router_topk": topk,
        "moe_router_score_function": draw(st.sampled_from(["softmax", "sigmoid"])),
        "moe_router_pre_softmax": topk == 1 or draw(st.booleans()),
        "moe_router_enable_expert_bias": draw(st.booleans()),
        "moe_aux_loss_coeff": draw(st.sampled_from([0.01, 0.0])),
        "moe_z_loss_coeff": draw(st.sampled_from([None, 0.001])),
    }
    if kind == "group_limited_greedy" or draw(st.booleans()):
        groups = draw(st.sampled_from([1, 2, 4]))
        config |= {"moe_router_num_groups": groups, "moe_router_group_topk": draw(st.integers(1, min(groups, topk)))}
    offered = {
        "norm_topk_prob": True,
        "seq_aux": True,
        "fix_router": True,
        "moe_revert_type_after_topk": True,
        **LEVELS,
    }
    return Recipe(config, {name: value for name, value in offered.items() if draw(st.booleans())})


def router_of(job):
    return job.models[0].decoder.layers[0].mlp.router


def follow_formula(subject, *runs):
    for run in runs:
        check(Job(subject, run))


@contract("models", ranks=1, cases=recipes(), always=RECIPES, examples=24)
def test_a_router_follows_its_formula(ranks, case):
    ranks.run(follow_formula, case.run())


@contract("models", ranks=2)
def test_ranks_that_share_a_sequence_route_it_as_one(ranks):
    ranks.run(
        follow_formula, *(recipe.run(layout) for recipe in (V2, FIXED) for layout in (Layout(tp=2), Layout(cp=2)))
    )


def choose_among_close_scores(subject, run, dtype):
    """In bf16, every one of these scores would round to 1/16."""
    router = router_of(Job(subject, run))
    order = torch.rand(6, 1, 16, generator=torch.Generator().manual_seed(0)).argsort(-1)
    logits = (order * 2.0**-14).bfloat16()
    with torch.no_grad():
        weights, chosen = router.routing(subject.place(logits))
    assert_identical("choices", chosen, reference.choose(logits.double(), 4).flatten(0, 1))
    assert weights.dtype == dtype


@contract("models", ranks=1)
def test_the_fp32_flags_keep_close_scores_apart(ranks):
    ranks.run(choose_among_close_scores, QWEN3_NEXT.run(), torch.bfloat16)
    ranks.run(choose_among_close_scores, replace(V2_LITE, options={"topk_softmax_in_fp32": True}).run(), torch.float32)
    unbiased = Recipe({TYPE: "softmax_topk"}, {"moe_revert_type_after_topk": True})
    ranks.run(choose_among_close_scores, unbiased.run(), torch.float32)


def route_at_capacity(subject, run):
    router = router_of(Job(subject, run))
    # Every token wants the same experts, so most lose them all.
    logits = subject.place(torch.arange(16.0).expand(8, 1, 16).contiguous()).requires_grad_()
    weights, chosen = router.routing(logits)
    with unscaled_losses(subject.device):
        (gradient,) = torch.autograd.grad(weights.square().sum(), logits)
    is_kept = chosen.any(1).cpu()
    assert is_kept.any()
    assert not is_kept.all()
    assert_close("sums of weights", weights.sum(1), is_kept.double())
    assert gradient.isfinite().all()


@contract("models", ranks=1)
def test_a_token_that_loses_all_its_experts_gets_no_nan(ranks):
    ranks.run(route_at_capacity, Recipe({"moe_expert_capacity_factor": 0.5}, NORM).run())


def route_with_padding(subject, run):
    versions.require(versions.HAS_PADDING_MASKS, "padding masks")
    job = Job(subject, run)
    router = router_of(job)
    bias = torch.zeros(16) if router.expert_bias is None else router.expert_bias.cpu()
    formula = Formula(job.config, Options(**run.options), bias.double())
    exact = formula.draw(8, 2, torch.Generator().manual_seed(0)).requires_grad_()
    logits, is_padding = subject.place(exact.detach().float()).requires_grad_(), torch.arange(8) >= 5
    weights, _ = router.routing(logits, padding_mask=subject.place(is_padding[:, None].repeat(1, 2)))
    with unscaled_losses(subject.device):
        (gradient,) = torch.autograd.grad(weights, logits, torch.zeros_like(weights))
    total = sum(coefficient * loss for coefficient, loss in formula.losses(exact[:5]).values())
    assert_close("gradient", gradient, torch.autograd.grad(total, exact)[0])


@contract("models", ranks=1, depth="default")
def test_padding_has_no_part_in_the_losses(ranks):
    ranks.run(route_with_padding, V2.run())


def count_and_update(subject, run):
    job = Job(subject, run)
    router, sent, counted = router_of(job), [], []
    router.register_forward_hook(lambda _, __, result: sent.append(result[1].sum(0).cpu()))
    finalize = job.config.finalize_model_grads_func

    def note_counts(*args, **kwargs):
        counted.append(router.local_tokens_per_expert.cpu().clone())
        finalize(*args, **kwargs)

    job.config.finalize_model_grads_func = note_counts
    before = router.expert_bias.cpu().clone()
    job.forward_backward(0, forward_only=True)
    counts = sum(sent)
    assert (counts.bfloat16().long() != counts).any(), "bf16 could hold these counts"
    job.forward_backward(0)
    assert_identical("token counts", counted[0], counts.float())
    expected = reference.updated_bias(before, counts, job.config.moe_router_bias_update_rate)
    assert_identical("expert bias", router.expert_bias, expected)


@contract("models", ranks=1)
@pytest.mark.parametrize("recipe", [V3, LONGCAT], ids=["sigmoid", "softmax"])
def test_each_token_is_counted_once_and_moves_the_bias(ranks, recipe):
    """Neither an evaluation nor the first pass of a recompute counts."""
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    ranks.run(count_and_update, replace(recipe.run(config=recompute), microbatch_size=48))
