"""Megatron's MoE layer on several ranks, with the routing fixed, and the formula that it must equal.

The formula treats each TP slice of an expert as an expert of its own, which gets the same rows.
"""

import math
from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from conformance.bounds import Bounded
from conformance.bounds.grouped_mlp import grouped_mlp_bounds
from conformance.bounds.moe_block import summed
from conformance.compare import Mismatch, assert_within
from conformance.contracts.experts.cases import GATED, Call, Routing
from conformance.strategies import Fill
from conformance.training import Layout, Model, Run, enable, transformer_config, use_layout, versions
from mindspeed_npu.megatron.versions.moe import rank_in

GROUPED = {"moe_grouped_gemm": True}
# What each path adds to `--moe-grouped-gemm`, and the dispatcher that it runs on.
PATHS = {
    "alltoall": ({}, "alltoall"),
    "allgather": ({}, "allgather"),
    "alltoall overlap": ({"moe_alltoall_overlap_comm": True}, "alltoall"),
    "allgather overlap": ({"moe_allgather_overlap_comm": True}, "allgather"),
    "bmm": ({"moe_bmm_mc2": True}, "alltoall"),
}


@contextmanager
def building(subject, layout, **options):
    """What is built inside has these options and this layout."""
    enable(subject, **options)
    try:
        use_layout(layout)
        model_parallel_cuda_manual_seed(0)
        yield
    finally:
        enable(subject)


def moe_layer(subject, layout, model, options, *, grouped_spec=False):
    with building(subject, layout, **options):
        spec = versions.moe_spec(model.experts, grouped=grouped_spec)
        return versions.build(spec, config=transformer_config(Run(layout, model)), layer_number=1).to(subject.device)


def own_slices(layer, of=lambda weight: weight.detach()):
    """By (expert, TP rank), views of w1 [H, F or 2F] and w2 [F, H], or of what `of` finds for those parameters."""
    experts, count, hidden = layer.experts, layer.num_local_experts, layer.config.hidden_size
    if hasattr(experts, "weight1"):
        w1, w2 = of(experts.weight1).view(count, hidden, -1), of(experts.weight2).view(count, -1, hidden)
        pairs = zip(w1, w2, strict=True)
    else:
        pairs = [(of(mlp.linear_fc1.weight).t(), of(mlp.linear_fc2.weight).t()) for mlp in experts.local_experts]
    keys = [(expert, rank_in(versions.expert_tp_group(experts))) for expert in layer.local_expert_indices]
    return dict(zip(keys, pairs, strict=True))


@dataclass(frozen=True)
class LayerCase:
    """The layout leaves no expert with a replica. Each rank has `tokens + rank * more_tokens` tokens."""

    layout: Layout
    path: str = "alltoall"
    local_experts: int = 2
    hidden: int = 8
    # Of one TP slice.
    inner: int = 6
    tokens: int = 5
    more_tokens: int = 0
    top_k: int = 2
    # Tokens choose among the first experts only, so that whole ranks may get none.
    popular: int | None = None
    fixed_capacity: bool = False
    activation: str = "swiglu"
    dtype: torch.dtype = torch.bfloat16
    whole_experts: bool = False
    into_main_grad: bool = False
    recompute: bool = False
    permute_fusion: bool = False
    fp8_recipe: str | None = None
    frozen: tuple[str, ...] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0

    @property
    def ranks(self):
        return self.layout.ep * (self.layout.expert_tp or self.layout.tp)

    @property
    def slices(self):
        return 1 if self.whole_experts else self.ranks // self.layout.ep

    @property
    def experts(self):
        return self.local_experts * self.ranks // self.slices

    @property
    def padded(self):
        return self.path == "bmm" or (self.fixed_capacity and PATHS[self.path][1] == "alltoall")

    @property
    def choices(self):
        return min(self.top_k, self.experts, self.popular or self.experts)

    def build(self, subject):
        config = {"moe_router_topk": self.choices, "moe_router_pre_softmax": True, **self.config}
        if self.padded:
            config |= {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
        if self.recompute:
            config |= {"recompute_granularity": "selective", "recompute_modules": ["moe_act"], **GROUPED}
        options, dispatcher = PATHS[self.path]
        options = {**GROUPED, **options, "moe_tp_extend_ep": self.whole_experts}
        options["moe_permute_fusion"] = self.permute_fusion
        if self.fp8_recipe:
            options |= {"fp8_format": "hybrid", "fp8_recipe": self.fp8_recipe}
        model = Model(
            hidden=self.hidden,
            heads=self.layout.tp,
            ffn=self.inner * self.slices,
            experts=self.experts,
            dispatcher=dispatcher,
            activation=self.activation,
            dtype=self.dtype,
            config=config,
        )
        layer = moe_layer(
            subject, self.layout, model, {**options, "gemm_gradient_accumulation_fusion": self.into_main_grad}
        )
        weights = self.weights()
        for (expert, tp_rank), pair in own_slices(layer).items():
            for own, whole in zip(pair, weights, strict=True):
                own.copy_(whole[expert * self.slices + tp_rank])
        for name, weight in (("w1", layer.experts.weight1), ("w2", layer.experts.weight2)):
            weight.requires_grad_(name not in self.frozen)
            if self.into_main_grad and weight.requires_grad:
                weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight, dtype=torch.float32), False
        return layer

    def weights(self):
        count, projected = self.experts * self.slices, self.inner * (2 if self.activation in GATED else 1)
        return (
            Fill(self.seed).make([count, self.hidden, projected], self.dtype, salt=0, gain=self.hidden**-0.5),
            Fill(self.seed).make([count, self.inner, self.hidden], self.dtype, salt=1, gain=self.inner**-0.5),
        )

    def batch(self, rank):
        """A rank's tokens, probabilities [tokens, experts], routing map and upstream gradient."""
        may_differ = PATHS[self.path][1] == "alltoall" and not self.padded
        count = self.tokens + rank * self.more_tokens * may_differ
        tokens, upstream, scores = (
            Fill(self.seed).make([count, width], self.dtype, salt=2 + 3 * rank + salt)
            for salt, width in enumerate((self.hidden, self.hidden, self.experts))
        )
        routed = torch.zeros(count, self.experts, dtype=torch.bool)
        if self.padded:
            capacity = math.ceil(count * self.choices / self.experts)
            routed.scatter_(0, scores.float().topk(capacity, dim=0).indices, True)
        else:
            routed.scatter_(1, scores[:, : self.popular].float().topk(self.choices).indices, True)
        return tokens, scores.sigmoid() * routed, routed, upstream

    def forward(self, subject, layer):
        """Returns this rank's output, its two leaves and its upstream gradient."""
        tokens, probs, routed, upstream = map(subject.place, self.batch(dist.get_rank()))
        tokens.requires_grad_("tokens" not in self.frozen)
        probs.requires_grad_()
        layer.router.forward = lambda *_, **__: (probs, routed)
        return layer(tokens[:, None])[0][:, 0], tokens, probs, upstream


def run_layer(subject, case):
    """On each rank: its output and the gradients of what it holds."""
    layer = case.build(subject)
    output, tokens, probs, upstream = case.forward(subject, layer)
    output.backward(upstream)
    results = {"output": output, "tokens.grad": tokens.grad, "probs.grad": probs.grad}

    def gradient(weight):
        if not weight.requires_grad:
            assert weight.grad is None
            return weight.detach()
        # Megatron's hook needs some gradient to fire, and the mark to ignore it.
        if weight.grad is None or (case.into_main_grad and not weight.grad_added_to_main_grad):
            raise Mismatch("a weight got no gradient, or was not marked as added to main_grad")
        return weight.main_grad if case.into_main_grad else weight.grad

    for (expert, tp_rank), pair in own_slices(layer, gradient).items():
        results |= {(name, expert, tp_rank): grad for name, grad in zip(("w1", "w2"), pair, strict=True)}
    return {name: tensor.detach().cpu().clone() for name, tensor in results.items() if tensor is not None}


def judge_layer(case, by_rank):
    """Holds what `run_layer` returned to the formula on all ranks' tokens."""
    tokens, probs, routed, upstream = map(torch.cat, zip(*map(case.batch, range(case.ranks)), strict=True))
    slices, rows = routed.repeat_interleave(case.slices, dim=1).t().nonzero(as_tuple=True)
    pairs = rows * case.experts + slices // case.slices
    counts = slices.bincount(minlength=case.experts * case.slices).tolist()
    inputs = dict(zip(("w1", "w2"), case.weights(), strict=True), tokens=tokens[rows], probs=probs.flatten()[pairs])
    exact = Call(Routing.of(*counts), activation=case.activation).oracle(inputs, upstream[rows])
    bounds = grouped_mlp_bounds(inputs, counts, case.activation, upstream[rows])

    for name, targets, shape in (
        ("output", rows, tokens.shape),
        ("tokens.grad", rows, tokens.shape),
        ("probs.grad", pairs, [probs.numel()]),
    ):
        if name.removesuffix(".grad") not in case.frozen:
            total = summed(Bounded(exact[name], bounds[name].error), targets, shape, case.dtype)
            actual = torch.cat([results[name] for results in by_rank]).view(shape)
            assert_within(name, actual, total.value, total, case.dtype)
    for name in {"w1", "w2"} - set(case.frozen):
        held = {key: grad for results in by_rank for key, grad in results.items() if key[0] == name}
        actual = torch.stack([held[name, index // case.slices, index % case.slices] for index in range(len(counts))])
        total = Bounded(exact[f"{name}.grad"], bounds[f"{name}.grad"].error)
        total, dtype = (total + 1, torch.float32) if case.into_main_grad else (total, case.dtype)
        assert_within(f"{name}.grad", actual, total.value, total, dtype)
