"""Every parallel path of the grouped experts, inside Megatron's MoE layer."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st

from conformance.compare import assert_identical, assert_saving
from conformance.contract import contract
from conformance.contracts.experts.cases import ACTIVATIONS
from conformance.contracts.experts.layers import PATHS, LayerCase, judge_layer, run_layer
from conformance.contracts.experts.tracing import tracing
from conformance.meters import NewStorages
from conformance.strategies import float_dtypes, seeds, sizes
from conformance.training import Layout

EP2 = Layout(ep=2)


def assert_same_results(by_rank, expected_by_rank):
    for results, expected in zip(by_rank, expected_by_rank, strict=True):
        for name in expected:
            assert_identical(str(name), results[name], expected[name])


def is_legal(case):
    if case.path == "bmm":
        return not case.whole_experts
    return case.path != "alltoall overlap" or case.slices < case.ranks


def layer_cases(size, paths=tuple(PATHS)):
    layouts = [Layout(tp=tp, ep=size // tp) for tp in (1, 2, 4) if tp <= size]
    return st.builds(
        LayerCase,
        layout=st.sampled_from([*layouts, Layout(tp=2, ep=size, expert_tp=1)]),
        path=st.sampled_from(paths),
        local_experts=st.sampled_from([2, 1, 3, 5]),
        hidden=st.sampled_from([8, 12, 36]),
        inner=sizes(17, 1),
        tokens=sizes(18, 1),
        more_tokens=st.integers(0, 3),
        top_k=st.integers(1, 3),
        popular=st.sampled_from([None, None, 1, 2]),
        fixed_capacity=st.booleans(),
        activation=st.sampled_from(ACTIVATIONS),
        dtype=float_dtypes(),
        whole_experts=st.booleans(),
        into_main_grad=st.booleans(),
        recompute=st.booleans(),
        permute_fusion=st.booleans(),
        frozen=st.lists(st.sampled_from(["tokens", "w1", "w2"]), unique=True).map(tuple),
        seed=seeds(),
    ).filter(is_legal)


@contract("experts", ranks=(2, 4, 8), cases=layer_cases, examples=12)
def test_drawn_layers_equal_the_formula(ranks, case):
    judge_layer(case, ranks.run(run_layer, case))


@contract("experts", ranks=(2, 4))
@pytest.mark.parametrize("path", PATHS)
def test_each_path_equals_the_formula(ranks, path):
    plain = LayerCase(Layout(tp=ranks.size // 2, ep=2), path, more_tokens=2)
    variants = [
        plain,
        replace(plain, popular=1, into_main_grad=True, recompute=True, permute_fusion=True),
        replace(plain, local_experts=5, into_main_grad=True, frozen=("w1",), dtype=torch.float32),
        replace(plain, layout=Layout(tp=ranks.size), permute_fusion=True),
        replace(plain, layout=Layout(tp=2, ep=ranks.size // 2), whole_experts=True, permute_fusion=True),
    ]
    for case in filter(is_legal, variants):
        judge_layer(case, ranks.run(run_layer, case))


@contract(
    "experts",
    ranks=2,
    depth="default",
    examples=8,
    cases=lambda size: layer_cases(size, ["alltoall overlap", "allgather overlap"]),
    always=[
        LayerCase(EP2, path, top_k=1, recompute=True, config={"moe_apply_probs_on_input": True})
        for path in ("alltoall overlap", "allgather overlap")
    ],
)
def test_overlap_and_recompute_change_no_bit(ranks, case):
    plain = replace(case, path=case.path.removesuffix(" overlap"), recompute=False)
    assert_same_results(ranks.run(run_layer, case), ranks.run(run_layer, plain))


@contract("experts", ranks=2, depth="default")
@pytest.mark.parametrize(("dispatcher", "recipe"), [("alltoall", "mxfp8"), ("allgather", "delayed")])
def test_overlap_and_recompute_change_no_bit_of_8_bit_experts(ranks, dispatcher, recipe):
    """The second rank gets no tokens, and must still join the reduction of amax."""
    unquantized = LayerCase(EP2, dispatcher, popular=2, into_main_grad=True)
    plain = replace(unquantized, fp8_recipe=recipe)
    by_rank = ranks.run(run_layer, replace(plain, path=f"{dispatcher} overlap", recompute=True))
    assert_same_results(by_rank, ranks.run(run_layer, plain))
    for name, tensor in ranks.run(run_layer, unquantized)[0].items():
        assert not torch.equal(by_rank[0][name], tensor), f"{name} was not quantized"


def trace_backward(subject, case):
    output, *_, upstream = case.forward(subject, case.build(subject))
    with tracing() as trace:
        output.backward(upstream)
    return trace.events


@contract("experts", ranks=2)
@pytest.mark.parametrize("wgrad", ["wgrad", "accumulate_wgrad"])
@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
def test_weight_gradients_compute_while_token_gradients_travel(ranks, dispatcher, wgrad):
    travel = {
        "alltoall": ["start all_to_all", wgrad, wgrad, "wait all_to_all"],
        "allgather": [
            "start all_gather",
            "start reduce_scatter",
            wgrad,
            "wait all_gather",
            wgrad,
            "wait reduce_scatter",
        ],
    }
    case = LayerCase(EP2, f"{dispatcher} overlap", tokens=16, into_main_grad=wgrad != "wgrad")
    for trace in ranks.run(trace_backward, case):
        assert trace == ["activate_backward", "matmul", "matmul", *travel[dispatcher]]


def trace_forward(subject, case):
    layer, bmm = case.build(subject), torch.bmm
    with (
        tracing() as trace,
        mock.patch.object(torch, "bmm", lambda *args, out: (trace.note("bmm"), bmm(*args, out=out))[1]),
    ):
        case.forward(subject, layer)
    return trace.events


@contract("experts", ranks=2)
def test_at_fixed_capacity_one_expert_travels_while_another_is_multiplied(ranks):
    start, wait = "start all_to_all", "wait all_to_all"
    there = ["exchange_matmul", start, start, wait, "bmm", wait, "bmm"]
    back = ["matmul_exchange", "bmm", start, "bmm", start, wait, wait]
    for trace in ranks.run(trace_forward, LayerCase(EP2, "bmm")):
        assert trace == [*there, "activate", *back]


def kept_bytes(subject, case):
    layer = case.build(subject)
    case.forward(subject, layer)  # Megatron's gather buffer is made once.
    with NewStorages(subject.device) as storages:
        output = case.forward(subject, layer)[0]
    return storages.live_bytes() - output.nbytes


@contract("experts", ranks=2, depth="default")
def test_the_allgather_overlap_frees_the_experts_input(subject, ranks):
    case = LayerCase(EP2, "allgather", hidden=64, tokens=32, top_k=4)
    plain, overlapped = (
        ranks.run(kept_bytes, replace(case, path=path))[0] for path in ("allgather", "allgather overlap")
    )
    rest = plain - case.ranks * case.tokens * case.local_experts * case.hidden * case.dtype.itemsize
    what = "grouped activations, by gather overlap"
    assert_saving(subject, "experts", what, baseline=plain, measured=overlapped, at_most=rest / plain)


@contract("experts", ranks=2)
@pytest.mark.parametrize("path", ["alltoall", "bmm"])
def test_main_grad_gets_sums_that_were_never_rounded_to_16_bits(ranks, path):
    for results in ranks.run(run_layer, LayerCase(EP2, path, tokens=16, into_main_grad=True)):
        for added in (total - 1 for name, total in results.items() if name[0] in ("w1", "w2")):
            assert (added != added.bfloat16()).float().median() == 1
