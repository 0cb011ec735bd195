"""`--moe-permute-fusion` inside Megatron's MoE layer: where it acts, and what it saves there.

test_layer.py and test_training.py judge its values on several ranks.
"""

from dataclasses import replace

import pytest
import torch

from conformance import emulator
from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.contracts.experts.layers import LayerCase, judge_layer, run_layer
from conformance.contracts.experts.test_layer import assert_same_results, kept_bytes
from conformance.contracts.experts.tracing import kernels_of
from conformance.training import Layout, Model, Run, compare_with_stock

ALONE = LayerCase(Layout(), local_experts=5, tokens=9, top_k=3, permute_fusion=True)
SPREAD = replace(ALONE, layout=Layout(ep=2))


def run_layer_and_count(subject, case):
    used, results = kernels_of(lambda: run_layer(subject, case))
    return {use.backend for use in used if use.kernel.startswith("permutation.")}, results


@contract("experts", ranks=1)
def test_a_rank_with_all_experts_equals_the_formula(ranks):
    for case in (
        replace(ALONE, popular=3, into_main_grad=True, recompute=True),
        replace(ALONE, path="allgather", dtype=torch.float32, frozen=("tokens",)),
    ):
        ((backends, results),) = ranks.run(run_layer_and_count, case)
        assert backends
        judge_layer(case, [results])


@contract("experts", ranks=1, depth="default")
@pytest.mark.parametrize(
    "change",
    [{"fp8_recipe": "mxfp8"}, {"config": {"moe_apply_probs_on_input": True}}],
    ids=["8 bits", "probabilities on the input"],
)
def test_with_one_expert_a_token_it_changes_no_bit(ranks, change):
    case = replace(ALONE, top_k=1, **change)
    assert_same_results(ranks.run(run_layer, case), ranks.run(run_layer, replace(case, permute_fusion=False)))


@contract("experts", ranks=2)
def test_it_acts_where_every_token_has_equally_many_experts(ranks):
    for change, acts in (
        ({}, True),
        ({"path": "alltoall overlap"}, True),
        ({"path": "allgather"}, False),
        ({"fixed_capacity": True}, False),
        ({"config": {"moe_expert_capacity_factor": 1.0}}, False),
    ):
        for backends, _ in ranks.run(run_layer_and_count, replace(SPREAD, **change)):
            assert bool(backends) == acts, change


def train_and_count(subject, run):
    used, _ = kernels_of(lambda: compare_with_stock(subject, run))
    assert any(use.kernel == "permutation.combine" for use in used)


@contract("experts", ranks=1, depth="default")
def test_mindspeeds_name_serves_megatrons_own_experts(ranks):
    ranks.run(
        train_and_count, Run(Layout(), Model(layers=1, experts=4), {"use_fused_moe_token_permute_and_unpermute": True})
    )


@contract("experts", ranks=1)
def test_a_rank_with_all_experts_keeps_no_copy_of_its_tokens(subject, ranks):
    case = replace(ALONE, hidden=64, tokens=32)
    (plain,), (fused,) = (ranks.run(kept_bytes, replace(case, permute_fusion=on)) for on in (False, True))
    # Stock's dispatcher lets go of the tokens, which the router keeps in a real layer.
    rest = plain - case.tokens * (case.top_k - 1) * case.hidden * case.dtype.itemsize
    what = "grouped activations, by permute fusion"
    assert_saving(subject, "experts", what, baseline=plain, measured=fused, at_most=rest / plain)


def measure_layer(subject, case):
    layer = case.build(subject)
    tokens, probs, routed, upstream = map(subject.place, case.batch(0))
    layer.router.forward = lambda *_, **__: (probs.requires_grad_(), routed)
    with emulator.measure() as measured:
        layer(tokens.requires_grad_()[:, None])[0].backward(upstream[:, None])
    return measured


def check_emulated_layer(ranks, vendor_calls):
    case = replace(ALONE, into_main_grad=True)
    (measured,) = ranks.run(measure_layer, case)
    assert (measured.host_syncs, measured.cpu_fallbacks, dict(measured.ai_cpu)) == (0, 0, {})
    assert sum(count for name, count in measured.operators.items() if "routing_map" in name) == vendor_calls
    judge_layer(case, ranks.run(run_layer, case))


@contract("experts", ranks=1, chip="a2")
def test_on_the_a2_the_vendors_operators_run_and_the_host_never_waits(subject, ranks):
    if not subject.emulated:
        pytest.skip("only the emulator counts calls")
    # The sort, the gather and the sum, their gradients, and the gather again.
    check_emulated_layer(ranks, 7)


@contract("experts", ranks=1, chip="950", depth="default")
def test_the_950_does_without_them_and_the_host_never_waits(subject, ranks):
    if not subject.emulated:
        pytest.skip("only the emulator counts calls")
    check_emulated_layer(ranks, 0)
