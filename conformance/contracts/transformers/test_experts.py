"""`experts_implementation="mindspeed"` gives what eager gives, and keeps less."""

from types import MethodType

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conformance import emulator, tolerances
from conformance.compare import assert_identical, assert_saving
from conformance.contract import contract
from conformance.contracts.transformers import models
from conformance.contracts.transformers.judging import PRECISIONS, judge, on_routed_tokens
from conformance.contracts.transformers.models import EXPERTS, FAMILIES, experts_of, model_of, tokens_of
from conformance.meters import NewStorages

GROUPED = {"experts.matmul", "experts.wgrad"}
BOTH_PATHS = ["qwen3_moe", "gpt_oss"]


@pytest.fixture(autouse=True)
def _enabled():
    with models.enabled():
        yield


def logits_of(seed):
    return lambda model, device, _: {"output": model(tokens_of(seed, 2, 32).to(device)).logits}


def one_module(subject, family, **sizes):
    return experts_of(model_of(family, "mindspeed", subject.seed, num_hidden_layers=1, **sizes))[0]


@contract("experts", depth="default")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_equals_eager(subject, family, precision):
    model = model_of(family, "mindspeed", subject.seed)
    kernels = judge(subject, model, logits_of(subject.seed), precision)
    assert kernels >= GROUPED
    assert ("experts.activate" in kernels) == (family != "gpt_oss"), "a plain SwiGLU is fused, and no other"


@contract("experts", depth="default")
@pytest.mark.parametrize("where", ["attention", "experts"])
@pytest.mark.parametrize("family", FAMILIES)
def test_lora_equals_eager(subject, family, where):
    model = models.with_lora(model_of(family, "mindspeed", subject.seed), where, subject.seed)
    kernels = judge(subject, model, logits_of(subject.seed), "bf16")
    assert kernels & GROUPED == (GROUPED if where == "experts" else {"experts.matmul"})


def clamped(experts):
    """At gpt-oss's own limit, no value here would reach it."""
    experts.limit = 1.0


def with_a_subclass(experts):
    class Shifted(type(experts.act_fn)):
        def forward(self, x):
            return super().forward(x) + 1

    experts.act_fn = Shifted()


def with_a_patched_forward(experts):
    experts.act_fn.forward = MethodType(torch.nn.Tanh.forward, experts.act_fn)


def with_a_hook(experts):
    experts.act_fn.register_forward_hook(lambda _, __, output: -output)


def with_parameters(experts):
    experts.act_fn = torch.nn.PReLU()


@contract("experts")
@pytest.mark.parametrize("change", [clamped, with_a_subclass, with_a_patched_forward, with_a_hook, with_parameters])
def test_the_activation_is_the_one_that_eager_runs(subject, change):
    change(experts := one_module(subject, "gpt_oss" if change is clamped else "qwen3_moe"))
    judge(subject, experts, on_routed_tokens(subject.seed, EXPERTS, 32), "fp32")


@contract("experts")
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "gpt-oss's"])
def test_another_ranks_experts_are_left_out(subject, activation):
    family, sizes = ("gpt_oss", {}) if activation == "gpt-oss's" else ("qwen3_moe", {"hidden_act": activation})
    experts = one_module(subject, family, **sizes)
    judge(subject, experts, on_routed_tokens(subject.seed, EXPERTS, 32, sentinels=True), "bf16")


@contract("experts")
@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("family", BOTH_PATHS)
def test_no_token_for_these_experts_gives_zeros(subject, family, count):
    experts = one_module(subject, family).to(subject.device)
    tokens, weights = (torch.ones(count, width, device=subject.device, requires_grad=True) for width in (32, 2))
    output = experts(tokens, torch.full((count, 2), EXPERTS, device=subject.device), weights)
    output.sum().backward()
    assert output.shape == tokens.shape
    assert not any(each.any() for each in (output, tokens.grad, weights.grad, *(p.grad for p in experts.parameters())))


def kept_bytes(subject, forward):
    with NewStorages(subject.device) as storages:
        output = forward()
    return storages.live_bytes() - output.nbytes


@contract("experts", depth="default")
@pytest.mark.parametrize("family", BOTH_PATHS)
def test_backward_keeps_less_than_eager(subject, family):
    experts, kept = one_module(subject, family).to(subject.device, torch.bfloat16), []
    call = on_routed_tokens(subject.seed, EXPERTS, 32, count=512)
    for experts.config._experts_implementation in ("eager", "mindspeed"):
        kept.append(kept_bytes(subject, lambda: call(experts, subject.device, torch.bfloat16)["output"]))
    what, at_most = f"{family}'s activations, of eager's", tolerances.TRANSFORMERS_EXPERTS_SHARE
    assert_saving(subject, "experts", what, baseline=kept[0], measured=kept[1], at_most=at_most)


@contract("experts", depth="default")
@pytest.mark.parametrize("family", BOTH_PATHS)
def test_a_checkpoint_frees_loras_merged_weights_and_changes_no_bit(subject, family):
    model = model_of(family, "mindspeed", subject.seed, num_hidden_layers=1)
    weight_bytes = experts_of(model)[0].down_proj.nbytes
    model = models.with_lora(model, "experts", subject.seed).to(subject.device)
    block, tokens = model.get_base_model().model.layers[0].mlp, torch.ones(1, 2, 32, device=subject.device)

    def forward(tokens):
        return result[0] if isinstance(result := block(tokens), tuple) else result

    def checkpointed():
        return torch.utils.checkpoint.checkpoint(forward, tokens, use_reentrant=False)

    params = [param for param in block.parameters() if param.requires_grad]
    plain, again = (torch.autograd.grad(output.sum(), params) for output in (forward(tokens), checkpointed()))
    for actual, expected in zip(again, plain, strict=True):
        assert_identical("a gradient", actual, expected)
    assert kept_bytes(subject, checkpointed) < weight_bytes


class Copies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.partition(".")[0] in ("clone", "copy_", "_to_copy", "index", "index_select", "cat"):
            self.largest = max(self.largest, args[0][0].numel() if isinstance(args[0], list) else args[0].numel())
        return func(*args, **(kwargs or {}))


@contract("experts", devices=["emulated"])
@pytest.mark.parametrize("family", BOTH_PATHS)
def test_the_host_never_waits_and_no_weight_is_copied(subject, family):
    experts = one_module(subject, family).to(subject.device, torch.bfloat16)
    tokens, weights = (torch.ones(4, n, dtype=torch.bfloat16).to(subject.device).requires_grad_() for n in (32, 2))
    indices, params = torch.arange(8).view(4, 2).to(subject.device), list(experts.parameters())
    with emulator.measure() as measured, Copies() as copies:
        grads = torch.autograd.grad(experts(tokens, indices, weights), [*params, tokens, weights], tokens.detach())
    assert (measured.host_syncs, measured.cpu_fallbacks, dict(measured.ai_cpu)) == (0, 0, {})
    assert 0 < copies.largest < experts.down_proj.numel()
    # Autograd would copy a gradient that is laid out otherwise.
    assert [grad.stride() for grad in grads[:-2] if grad.dim() == 3] == [p.stride() for p in params if p.dim() == 3]
