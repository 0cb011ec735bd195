"""Settings of Megatron's that change what the MoE layer computes keep their meaning on our experts."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.experts.layers import GROUPED, PATHS, LayerCase, moe_layer
from conformance.strategies import Fill
from conformance.training import Layout, Model

EP2 = Layout(ep=2)
ON_INPUT = {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True}


def weigh_the_input(subject, options):
    model = Model(hidden=8, ffn=12, experts=4, config=ON_INPUT)
    experts, counts = moe_layer(subject, EP2, model, options).experts, torch.tensor([3, 4])
    tokens, probs = (subject.place(Fill(seed).make(shape, torch.bfloat16)) for seed, shape in enumerate(([7, 8], [7])))
    weighed, _ = experts(tokens, counts, probs)
    experts.config.moe_apply_probs_on_input = False
    by_hand, _ = experts(probs[:, None] * tokens, counts, torch.ones_like(probs))
    assert_identical("output", weighed, by_hand)


@contract("experts", ranks=2)
@pytest.mark.parametrize("options", [GROUPED, {"prof_file": "unused"}], ids=["grouped", "sequential"])
def test_probabilities_can_weigh_the_input(ranks, options):
    ranks.run(weigh_the_input, options)


def add_a_shared_expert(subject, case):
    outputs = []
    for overlap in (False, True):
        torch.manual_seed(dist.get_rank())
        config = {"moe_shared_expert_intermediate_size": 6, "moe_shared_expert_overlap": overlap}
        shared = replace(case, config=config)
        layer = shared.build(subject)
        assert (layer.token_dispatcher.shared_experts is not None) == overlap
        outputs.append(shared.forward(subject, layer)[0])
    assert_identical("output", *outputs)


@contract("experts", ranks=2)
@pytest.mark.parametrize("path", [path for path, (_, dispatcher) in PATHS.items() if dispatcher == "alltoall"])
def test_an_overlapped_shared_expert_changes_no_bit(ranks, path):
    ranks.run(add_a_shared_expert, LayerCase(EP2, path))


def keep_the_input_in_fp8(subject):
    def input_grad(options, stores):
        torch.manual_seed(0)
        config = {"bias_activation_fusion": True, "activation_func_fp8_input_store": stores}
        experts = moe_layer(subject, Layout(), Model(hidden=8, ffn=12, experts=2, config=config), options).experts
        tokens = subject.place(Fill(0, 8).make([7, 8], torch.bfloat16)).requires_grad_()
        output, _ = experts(tokens, torch.tensor([3, 4]), subject.place(torch.ones(7, dtype=torch.bfloat16)))
        return torch.autograd.grad(output.sum(), tokens)[0].float()

    rounded, exact = input_grad({}, True), input_grad({}, False)
    for options in (GROUPED, {"use_fused_swiglu": True}):
        ours = input_grad(options, True)
        assert (ours - rounded).norm() < (ours - exact).norm()


@contract("experts", ranks=1, depth="default", devices=["cpu", "cuda"])
def test_backward_can_keep_the_activations_input_in_fp8(ranks):
    ranks.run(keep_the_input_in_fp8)
