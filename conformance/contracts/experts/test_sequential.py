"""The sequential experts, against Megatron's SequentialMLP."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.experts.cases import ACTIVATIONS
from conformance.contracts.experts.layers import moe_layer
from conformance.contracts.experts.tracing import tracing
from conformance.strategies import Fill, seeds, sizes
from conformance.training import Layout, Model, versions

MARKED = {"prof_file": "unused"}


@dataclass(frozen=True)
class Case:
    """Under TP the experts get their rank's columns, and have no biases, which Megatron refuses there."""

    counts: tuple[int, ...] = (3, 0, 4)
    tp: bool = False
    activation: str = "swiglu"
    seed: int = 0

    def build(self, subject, options):
        layout = Layout(tp=2) if self.tp else Layout(ep=2)
        experts = len(self.counts) * layout.ep
        model = Model(
            hidden=8, ffn=12, experts=experts, activation=self.activation, bias=versions.HAS_MOE_BIASES and not self.tp
        )
        model = replace(model, config={"moe_router_topk": 1, "moe_router_pre_softmax": True})
        module = moe_layer(subject, layout, model, options).experts
        for salt, param in enumerate(module.parameters(), start=100 * (1 + dist.get_rank())):
            # Small enough that a hard-shrink marker would zero most values.
            param.detach().copy_(Fill(self.seed).make(param.shape, param.dtype, salt=salt, gain=0.3))
        return module

    def batch(self, subject):
        shapes = [sum(self.counts), 8], [sum(self.counts)], [sum(self.counts), 8]
        return [subject.place(Fill(self.seed).make(shape, torch.bfloat16, salt=i)) for i, shape in enumerate(shapes)]


def run_experts(subject, case, options):
    module, (tokens, probs, upstream) = case.build(subject, options), case.batch(subject)
    if case.tp and options:
        tokens = tokens.chunk(2, dim=1)[dist.get_rank()]
    output, bias = module(tokens.requires_grad_(), torch.tensor(case.counts), probs.requires_grad_())
    assert bias is None
    output.backward(upstream)
    results = {"output": output.detach(), "tokens.grad": tokens.grad, "probs.grad": probs.grad}
    results |= {f"{name}.grad": param.grad for name, param in module.named_parameters()}
    return {name: tensor.cpu() for name, tensor in results.items()}


@contract(
    "experts",
    ranks=2,
    examples=9,
    cases=st.builds(
        Case,
        st.lists(sizes(9), min_size=1, max_size=4).map(tuple),
        st.booleans(),
        st.sampled_from(ACTIVATIONS),
        seeds(),
    ),
    always=[Case(), Case(tp=True), Case((0, 0), tp=True)],
)
def test_marks_biases_and_the_column_gather_change_no_bit(ranks, case):
    stock = ranks.run(run_experts, case, {})
    # A sum of two terms does not depend on their order.
    column_grads = (stock[0]["tokens.grad"] + stock[1]["tokens.grad"]).chunk(2, dim=1)
    for rank, results in enumerate(ranks.run(run_experts, case, MARKED)):
        expected = {**stock[rank], "tokens.grad": column_grads[rank]} if case.tp else stock[rank]
        for name in expected:
            assert_identical(name, results[name], expected[name])


def gathers_under_way(subject):
    case = Case((2, 3, 1), tp=True)
    module, (tokens, probs, _) = case.build(subject, MARKED), case.batch(subject)
    with pytest.raises(ValueError, match="tokens must"):
        module(tokens[:, :3], torch.tensor(case.counts), probs)
    with pytest.raises(ValueError, match="tokens_per_expert"):
        module(tokens[:, :4], torch.tensor([2, 3, 2]), probs)
    with tracing() as trace:
        for expert in module.local_experts:
            expert.register_forward_hook(lambda *_: trace.note("expert"))
        module(tokens[:, :4], torch.tensor(case.counts), probs)
    return trace.events


@contract("experts", ranks=2)
def test_the_next_experts_columns_travel_while_one_computes(ranks):
    start, wait = "start all_gather", "wait all_gather"
    for trace in ranks.run(gathers_under_way):
        assert trace == [start, start, wait, "expert", start, wait, "expert", wait, "expert"]


def profiled_ranges(subject):
    case = Case()
    module, (tokens, probs, _) = case.build(subject, MARKED), case.batch(subject)
    with torch.autograd.profiler.profile() as profile:
        output, _ = module(tokens, torch.tensor(case.counts), probs)
    assert_identical("the profiled output", output, module(tokens, torch.tensor(case.counts), probs)[0])
    return [event.name for event in profile.function_events if event.name.startswith("expert")]


@contract("experts", ranks=2, devices=["cpu"], depth="default")
def test_each_expert_is_a_profiler_range(ranks):
    assert ranks.run(profiled_ranges) == [[f"expert {3 * rank + index}" for index in range(3)] for rank in range(2)]
