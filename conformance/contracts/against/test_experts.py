"""Megatron's MoE layer with MindSpeed's grouped experts in it."""

import torch

from conformance.probes.operators import GROUPED_MLP
from conformance.probes.probe import probe

GELU = "--bf16 --num-experts 4 --moe-grouped-gemm --disable-bias-linear"
SWIGLU, LEGACY = f"{GELU} --swiglu", "--moe-use-legacy-grouped-gemm"
ALL_TO_ALL = f"{SWIGLU} --moe-token-dispatcher-type alltoall"
# The vendor's SwiGLU takes no empty input, so only these can serve a rank without tokens.
WITH_GELU = (
    GELU,
    f"{GELU} {LEGACY} --gemm-gradient-accumulation-fusion",
    f"{GELU} {LEGACY} --recompute-activation-function",
)
PATHS = (*WITH_GELU, SWIGLU, f"{SWIGLU} {LEGACY}", ALL_TO_ALL, f"{ALL_TO_ALL} --moe-permute-fusion")
EXTENDED = (
    f"{SWIGLU} {LEGACY} --tensor-model-parallel-size 2 --sequence-parallel --moe-token-dispatcher-type alltoall_seq "
    "--moe-permutation-async-comm --moe-tp-extend-ep"
)


def experts_under(flags):
    return [
        GROUPED_MLP if LEGACY in flags else "megatron.core.extensions.transformer_engine.TEColumnParallelGroupedLinear"
    ]


def moe_layer(config):
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.transformer.spec_utils import build_module

    legacy = config.moe_use_legacy_grouped_gemm
    spec_of = specs.get_gpt_layer_local_spec if legacy else specs.get_gpt_layer_with_transformer_engine_spec
    spec = spec_of(num_experts=4, moe_grouped_gemm=True, moe_use_legacy_grouped_gemm=legacy)
    layer = build_module(spec, config=config).mlp.to(torch.cuda.current_device(), config.params_dtype)
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.data.copy_(torch.randn(parameter.shape) / 16)
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    return layer


def formula(config, x, chosen, weights):
    probs = (x @ weights["router.weight"].T).masked_fill(~chosen, -torch.inf).softmax(-1)
    if "experts.weight1" in weights:
        w1, w2 = weights["experts.weight1"].view(4, 256, -1), weights["experts.weight2"].view(4, -1, 256)
    else:
        w1, w2 = (torch.stack([weights[f"experts.linear_fc{n}.weight{e}"].T for e in range(4)]) for n in (1, 2))
    gate, *linear = (x @ w1).chunk(1 + config.gated_linear_unit, -1)
    return (probs.T[..., None] * (config.activation_func(gate) * (linear[0] if linear else 1)) @ w2).sum(0)


def beside_the_formula(config, tokens):
    layer = moe_layer(config)
    exact = {name: p.detach().cpu().double().requires_grad_() for name, p in layer.named_parameters()}
    x, upstream = torch.randn(2, tokens, 1, 256).to(layer.router.weight)
    wide, chosen = x.cpu().double().requires_grad_(), layer.router(x)[1].cpu()
    output, expected = layer(x.requires_grad_())[0], formula(config, wide[:, 0], chosen, exact)[:, None]
    output.backward(upstream)
    expected.backward(upstream.cpu().double())
    grads = {name: p.main_grad + (0 if p.grad is None else p.grad) for name, p in layer.named_parameters()}
    seen = {"output": (output, expected), "x.grad": (x.grad, wide.grad)}
    return seen | {f"{name}.grad": (grads[name].to(x), exact[name].grad) for name in exact}


@probe("experts", "The grouped experts give wrong results", *PATHS, seams=experts_under, ways_round=LEGACY)
def test_the_moe_layer(config):
    return beside_the_formula(config, tokens=37)


@probe(
    "experts", "Experts without tokens spoil the results", *PATHS, seams=experts_under, rests_on=[test_the_moe_layer]
)
def test_idle_experts(config):
    seen = beside_the_formula(config, tokens=1)
    del seen["router.weight.grad"]  # of one token, it is a difference that may cancel
    return seen


@probe(
    "experts",
    "A rank without tokens gets wrong gradients",
    *WITH_GELU,
    ways_round=LEGACY,
    seams=experts_under,
    rests_on=[test_the_moe_layer],
)
def test_an_idle_rank(config):
    experts = moe_layer(config).experts
    x = next(experts.parameters()).new_zeros(0, 256).requires_grad_()
    experts(x, torch.zeros(4, dtype=torch.int64), x.new_zeros(0))[0].sum().backward()
    grads = {name: p.main_grad + (0 if p.grad is None else p.grad) for name, p in experts.named_parameters()}
    return {f"{name}.grad": (grad.abs(), torch.zeros_like(grad)) for name, grad in grads.items()}


@probe(
    "experts", "TP does not extend EP", EXTENDED, f"{EXTENDED} --use-cpu-initialization", ranks=2, seams=experts_under
)
def test_each_rank_of_tp_holds_whole_experts(config):
    from megatron.core.parallel_state import get_expert_tensor_parallel_world_size

    before, experts = get_expert_tensor_parallel_world_size(), moe_layer(config).experts
    return {
        "the elements of two experts": (sum(p.numel() for p in experts.parameters()), 2 * 3 * 256 * 256),
        "the size of expert TP afterwards": (get_expert_tensor_parallel_world_size(), before),
    }
