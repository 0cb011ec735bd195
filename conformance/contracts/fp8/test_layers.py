"""Both layers in 8 bits, a stage at a time: each stage is judged on what the layer's own previous stage gave it."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import strategies as st

from conformance.bounds.grouped_mlp import grouped_mlp_bounds
from conformance.bounds.norm_linear import norm_linear_bounds
from conformance.compare import assert_identical, assert_within
from conformance.contract import contract
from conformance.contracts.fp8.recipes import EACH_KIND, recipes
from conformance.differentiate import differentiate
from conformance.strategies import Fill, seeds, sizes
from conformance.training.formulas.fp8_matmuls import record
from mindspeed_npu.experts.linear import Projection
from mindspeed_npu.experts.mlp import run_mlp
from mindspeed_npu.fp8 import Fp8DenseFactory, Fp8GroupedFactory, Recipe
from mindspeed_npu.layernorm_linear.fused import norm_then_linear
from mindspeed_npu.layernorm_linear.norm import NormKind
from mindspeed_npu.layernorm_linear.plan import LinearPlan

DTYPE, EPS = torch.bfloat16, 1e-5


@dataclass(frozen=True)
class NormCase:
    recipe: Recipe
    # Of one rank.
    rows: int = 35
    inputs: int = 70
    outputs: int = 33
    norm: str = "layer"
    sequence_parallel: bool = True
    fuse_collectives: bool = True
    recompute: bool = True
    seed: int = 0

    def make(self, ranks):
        """The whole problem's inputs, and its upstream gradient."""
        rows, outputs = self.rows * ranks, self.outputs * ranks
        shapes = {"x": (rows, self.inputs), "norm_weight": [self.inputs], "norm_bias": [self.inputs]}
        shapes |= {"weight": (outputs, self.inputs), "bias": [outputs], "upstream": (rows, outputs)}
        inputs = {name: Fill(self.seed).make(shape, DTYPE, salt=i) for i, (name, shape) in enumerate(shapes.items())}
        upstream = inputs.pop("upstream")
        return inputs | ({"norm_bias": None} if self.norm == "rms" else {}), upstream


NORM_CASES = st.builds(
    NormCase,
    recipes(),
    sizes(70, 1),
    sizes(140, 2),
    sizes(70, 1),
    st.sampled_from(["rms", "layer"]),
    *3 * [st.booleans()],
    seeds(),
)


def run_norm_linear(subject, case, ranks):
    rank, group = (dist.get_rank(), dist.group.WORLD) if ranks > 1 else (0, None)
    whole, upstream = case.make(ranks)
    own = {name: whole[name].chunk(ranks)[rank] for name in ("weight", "bias", *["x"] * case.sequence_parallel)}
    factory = Fp8DenseFactory(case.recipe, group)
    recording = record(factory)
    plan = LinearPlan.over(group, case.sequence_parallel, fuse_collectives=case.fuse_collectives, start_matmuls=factory)
    kind = NormKind(case.norm == "layer", EPS, False)

    def layer(x, norm_weight, norm_bias, weight, bias):
        return norm_then_linear(x, norm_weight, norm_bias, weight, bias, kind, plan, case.recompute)

    return differentiate(layer, whole | own, upstream.chunk(ranks, 1)[rank], subject.device), recording


def judge_norm_linear(case, by_rank):
    ranks = len(by_rank)
    whole, upstream = case.make(ranks)
    calls = []
    for rank, (results, recording) in enumerate(by_rank):
        recording.judge(f"rank {rank}")
        (call,) = recording.calls
        forward = assert_wired(call, whole["weight"].chunk(ranks)[rank], results["weight.grad"])
        assert_identical("the bias of the matmul", forward.bias, whole["bias"].chunk(ranks)[rank])
        assert_identical(
            "the gradient of the matmul", call.matmuls["dgrad"].operands[0], upstream.chunk(ranks, 1)[rank]
        )
        assert_identical("output", results["output"], forward.result)
        calls.append(call.matmuls)

    # With an identity for each rank's weight, the 16-bit layer is the norm alone, and its gradient is the ranks' sum.
    norm = {name: whole[name] for name in ("x", "norm_weight", "norm_bias")}
    norm["weight"] = torch.eye(case.inputs, dtype=DTYPE).repeat(ranks, 1)
    grad_normed = torch.cat([call["dgrad"].result for call in calls], 1)
    bounds = norm_linear_bounds(norm, grad_normed, norm=case.norm, eps=EPS, zero_centered_gamma=False, ranks=ranks)
    normed = torch.cat([call["forward"].operands[0] for call in calls], 1)
    assert_bounded("the normed rows", normed, bounds["output"])
    grads = [results["x.grad"] for results, _ in by_rank]
    for grad in [torch.cat(grads)] if case.sequence_parallel else grads:
        assert_bounded("x.grad", grad, bounds["x.grad"])


def assert_wired(call, weight, weight_grad):
    """The three matmuls of a call met the same tensors, and the last one's result is the weight's gradient."""
    forward, dgrad, wgrad = (call.matmuls[kind] for kind in ("forward", "dgrad", "wgrad"))
    assert_identical("the weight in forward", forward.operands[1], weight)
    assert_identical("the weight in dgrad", dgrad.operands[1], weight)
    assert_identical("the input in wgrad", wgrad.operands[0], forward.operands[0])
    assert_identical("the gradient in wgrad", wgrad.operands[1], dgrad.operands[0])
    assert_identical("the weight's gradient", weight_grad, wgrad.result)
    return forward


def assert_bounded(name, actual, bound):
    assert_within(name, actual, bound.value, bound, DTYPE)


@contract("norm-linear", cases=NORM_CASES, always=[NormCase(recipe) for recipe in EACH_KIND], examples=10)
def test_norm_linear_is_right_at_each_stage(subject, case):
    judge_norm_linear(case, [run_norm_linear(subject, case, 1)])


@contract("norm-linear", ranks=(2, 4), cases=NORM_CASES, always=[NormCase(EACH_KIND[0])], examples=8)
def test_parallel_norm_linear_is_right_at_each_stage(ranks, case):
    judge_norm_linear(case, ranks.run(run_norm_linear, case, ranks.size))


@dataclass(frozen=True)
class ExpertCase:
    recipe: Recipe
    counts: tuple[int, ...] = (35, 0, 70)
    hidden: int = 40
    inner: int = 33
    activation: str = "swiglu"
    recompute: bool = True
    seed: int = 0


EXPERT_CASES = st.builds(
    ExpertCase,
    recipes(),
    st.lists(sizes(70), min_size=1, max_size=4).map(tuple),
    sizes(70, 1),
    sizes(70, 1),
    st.sampled_from(["swiglu", "geglu", "gelu", "squared_relu"]),
    st.booleans(),
    seeds(),
)


@contract("experts", cases=EXPERT_CASES, always=[ExpertCase(recipe) for recipe in EACH_KIND], examples=10)
def test_experts_are_right_at_each_stage(subject, case):
    experts, rows = len(case.counts), sum(case.counts)
    wide = case.inner * (2 if case.activation.endswith("glu") else 1)
    shapes = {"tokens": (rows, case.hidden), "w1": (experts, case.hidden, wide)}
    shapes |= {"w2": (experts, case.inner, case.hidden), "probs": [rows], "upstream": (rows, case.hidden)}
    inputs = {name: Fill(case.seed, 0.5).make(shape, DTYPE, salt=i) for i, (name, shape) in enumerate(shapes.items())}
    upstream, counts = inputs.pop("upstream"), torch.tensor(case.counts)
    factories = Fp8GroupedFactory(case.recipe), Fp8GroupedFactory(case.recipe)
    first, second = map(record, factories)

    def layer(tokens, w1, w2, probs):
        fc1, fc2 = (Projection(weight, start(counts)) for weight, start in zip((w1, w2), factories, strict=True))
        return run_mlp(tokens, probs, fc1, fc2, case.activation, case.recompute)

    results = differentiate(layer, inputs, upstream, subject.device)
    first.judge("fc1")
    second.judge("fc2")
    fc1, dgrad1 = assert_wired(first.calls[0], inputs["w1"], results["w1.grad"]), first.calls[0].matmuls["dgrad"]
    fc2, dgrad2 = assert_wired(second.calls[0], inputs["w2"], results["w2.grad"]), second.calls[0].matmuls["dgrad"]
    assert_identical("the input of fc1", fc1.operands[0], inputs["tokens"])
    assert_identical("output", results["output"], fc2.result)
    assert_identical("the gradient of fc2", dgrad2.operands[0], upstream)
    assert_identical("tokens.grad", results["tokens.grad"], dgrad1.result)

    # With identities for weights, the 16-bit layer is the activation alone.
    activation = {"tokens": fc1.result, "w1": torch.eye(wide)[None], "w2": torch.eye(case.inner, wide)[None]}
    grad_inner = F.pad(dgrad2.result, (0, wide - case.inner))
    bounds = grouped_mlp_bounds({**activation, "probs": inputs["probs"]}, [rows], case.activation, grad_inner)
    assert_bounded("the input of fc2", fc2.operands[0], bounds["output"][:, : case.inner])
    assert_bounded("the gradient of fc1", dgrad1.operands[0], bounds["tokens.grad"])
    assert_bounded("probs.grad", results["probs.grad"], bounds["probs.grad"])
