"""Pins the experts' formula to code that nobody here wrote. In fp64 they agree to torch's default closeness."""

from functools import partial

import pytest
import torch

import mindspeed_npu
import mindspeed_ref
from conformance.contracts.experts.cases import ACTIVATIONS, Call, Routing
from conformance.contracts.experts.test_block import Block
from conformance.differentiate import differentiate

SMALL = Call(Routing.of(3, 0, 2), 4, 3, torch.float64, probs_dtype=torch.float64)


def assert_same_results(case, other):
    expected = differentiate(other, case.inputs(), case.upstream())
    torch.testing.assert_close(differentiate(case.bind(mindspeed_ref), case.inputs(), case.upstream()), expected)


@pytest.mark.parametrize("package", [mindspeed_ref, mindspeed_npu], ids=lambda package: package.__name__)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradcheck(package, activation):
    case = Call(**{**vars(SMALL), "activation": activation, "recompute": True})
    mlp, inputs = case.bind(package), [tensor.requires_grad_() for tensor in case.inputs().values()]
    assert torch.autograd.gradcheck(lambda tokens, w1, w2, probs: mlp(tokens, w1, w2, probs=probs), inputs)


@pytest.mark.parametrize(("activation", "hidden_act"), [("swiglu", "silu"), ("geglu", "gelu")])
def test_equals_the_experts_of_transformers_mixtral(activation, hidden_act):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    case = Call(**{**vars(SMALL), "activation": activation})
    config = MixtralConfig(
        hidden_size=case.hidden, intermediate_size=case.inner, num_local_experts=3, hidden_act=hidden_act
    )
    config._experts_implementation = "eager"
    block, chosen = MixtralExperts(config), torch.repeat_interleave(case.counts())

    def theirs(tokens, w1, w2, probs):
        weights = {"gate_up_proj": w1.mT, "down_proj": w2.mT}
        return torch.func.functional_call(block, weights, (tokens, chosen[:, None], probs[:, None]))

    assert_same_results(case, theirs)
    routed, upstream = Block(5, 3, 2, 4, 3, dtype=torch.float64, probs_dtype=torch.float64).tensors()

    def their_block(tokens, w1, w2, routing, probs):
        weights = {"gate_up_proj": w1.mT, "down_proj": w2.mT}
        return torch.func.functional_call(block, weights, (tokens, routing, probs))

    ours = partial(mindspeed_ref.moe_block, activation=activation)
    torch.testing.assert_close(differentiate(ours, routed, upstream), differentiate(their_block, routed, upstream))


def compare_with_sequential_mlp(subject):
    from conformance.contracts.experts.layers import moe_layer
    from conformance.training import Layout, Model

    for activation in ACTIVATIONS:
        case = Call(**{**vars(SMALL), "activation": activation})
        model = Model(hidden=case.hidden, ffn=case.inner, experts=3, activation=activation, dtype=torch.float64)
        stock = moe_layer(subject, Layout(), model, {}).experts

        def theirs(tokens, w1, w2, probs, stock=stock, case=case):
            weights = {
                f"local_experts.{expert}.{linear}.weight": matrix.t()
                for linear, stacked in (("linear_fc1", w1), ("linear_fc2", w2))
                for expert, matrix in enumerate(stacked)
            }
            return torch.func.functional_call(stock, weights, (tokens, case.counts(), probs))[0]

        assert_same_results(case, theirs)


@pytest.mark.ranks(1)
def test_equals_megatrons_sequential_mlp(ranks):
    ranks.run(compare_with_sequential_mlp)
