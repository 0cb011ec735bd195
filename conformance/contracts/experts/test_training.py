"""A small MoE GPT under each of the experts' flags, trained against stock Megatron."""

from dataclasses import replace

import pytest

from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.contracts.experts.layers import GROUPED
from conformance.meters import NewStorages
from conformance.training import Job, Layout, Model, Run, compare_with_stock

MOE = Model(layers=1, experts=4)
EP2, TP2 = Layout(ep=2), Layout(tp=2)
SHARED = {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_overlap": True}
CAPACITY = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
ON_INPUT = {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True}
FUSION, RECOMPUTE = "gemm_gradient_accumulation_fusion", "recompute_activation_function"
PERMUTE = "moe_permute_fusion"


def grouped(name, layout, *flags, depth="default", overlap=False, **model):
    run = Run(layout, replace(MOE, **model), {**GROUPED, **dict.fromkeys(flags, True)}, overlap=overlap)
    size = max(2, layout.ep * layout.tp)
    return pytest.param(run, id=name, marks=[pytest.mark.ranks(size), pytest.mark.depth(depth)])


@contract("experts")
@pytest.mark.parametrize(
    "run",
    [
        grouped("fused accumulation", EP2, FUSION, RECOMPUTE, depth="quick", overlap=True),
        grouped("frozen", Layout(), FUSION, PERMUTE, activation="gelu", frozen=("experts.linear_fc1",), overlap=True),
        grouped("expert TP", TP2, PERMUTE, activation="geglu", config={"moe_router_dtype": "fp32"}),
        grouped("extended EP", TP2, "moe_tp_extend_ep", "moe_alltoall_overlap_comm", activation="squared_relu"),
        grouped(
            "alltoall overlap",
            EP2,
            "moe_alltoall_overlap_comm",
            FUSION,
            PERMUTE,
            RECOMPUTE,
            overlap=True,
            config=SHARED,
        ),
        grouped("probabilities on the input", EP2, config=ON_INPUT),
        grouped("bmm, probabilities on the input", EP2, "moe_bmm_mc2", config=CAPACITY | ON_INPUT),
        grouped("bmm", Layout(tp=2, ep=2), "moe_bmm_mc2", FUSION, RECOMPUTE, depth="deep", config=CAPACITY | SHARED),
    ],
)
def test_grouped_experts_train_as_stock(ranks, run):
    ranks.run(compare_with_stock, run)


@contract("experts", ranks=2, depth="default")
def test_sequential_experts_with_biases_train_bit_for_bit(ranks):
    ranks.run(compare_with_stock, Run(EP2, replace(MOE, bias=True), {"prof_file": "unused", RECOMPUTE: True}))


def bytes_kept_for_backward(subject, run):
    job = Job(subject, run)
    job.forward_backward(0)
    with NewStorages(subject.device) as storages:
        losses = job.forward(job.chunks[0], job.tokens(0)[0])
    return storages.live_bytes() - losses.nbytes


@contract("experts", ranks=1, depth="default")
def test_the_recompute_flag_frees_the_experts_activation(subject, ranks):
    """The checkpoint also keeps generator states, so the saving is judged by how it grows with the inner width."""
    narrow, wide = (Run(model=replace(MOE, ffn=ffn)) for ffn in (16, 128))

    def growth(**options):
        kept = [
            ranks.run(bytes_kept_for_backward, replace(run, options=GROUPED | options))[0] for run in (narrow, wide)
        ]
        return kept[1] - kept[0]

    # SwiGLU keeps its gate, its up projection and its output, which is the one that goes.
    what, plain, recomputed = "grouped activations, by recompute", growth(), growth(**{RECOMPUTE: True})
    assert_saving(subject, "experts", what, baseline=plain, measured=recomputed, at_most=2 / 3)


def train_and_compare_replicas(subject, run):
    job = Job(subject, run)
    job.train(0)
    job.weights()


@contract("experts", ranks=2, depth="default")
def test_whole_experts_on_tp_ranks_stay_replicas(ranks):
    """With expert TP 1 and no EP, the TP ranks hold the same experts but see different tokens."""
    ranks.run(train_and_compare_replicas, Run(Layout(tp=2, expert_tp=1), MOE, GROUPED))
