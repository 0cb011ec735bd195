"""The layer that MindSpeed puts in Transformer Engine's place, and the norm that stands alone."""

import torch

from conformance.probes.operators import FUSED_LAYER
from conformance.probes.probe import probe

NO_BIAS = "--bf16 --disable-bias-linear"
RMS = f"{NO_BIAS} --normalization RMSNorm"
FUSED, CENTERED = f"{RMS} --use-fused-rmsnorm", f"{NO_BIAS} --apply-layernorm-1p"
FP16 = "--fp16 --disable-bias-linear --normalization RMSNorm"
UNFUSED_WGRAD = "--bf16 --no-gradient-accumulation-fusion"
TP = "--bf16 --tensor-model-parallel-size 2 --sequence-parallel"
NORMS = ("--bf16", CENTERED, "", NO_BIAS, RMS, FUSED, f"{RMS} --apply-layernorm-1p")


def fused_layer(config, skip_bias_add=False):
    from megatron.core.extensions.transformer_engine import TELayerNormColumnParallelLinear as Layer

    options = {"gather_output": False, "bias": config.add_bias_linear, "skip_bias_add": skip_bias_add}
    return Layer(256, 32, config=config, init_method=config.init_method, is_expert=False, **options)


def randomized(layer):
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.data.copy_(torch.randn(parameter.shape) / parameter.shape[-1] ** (parameter.dim() / 2 - 0.5))
    return {name: p.detach().cpu().double().requires_grad_() for name, p in layer.named_parameters()}


def norm(config, x, gamma, beta=0):
    x = x - x.mean(-1, keepdim=True) * (config.normalization == "LayerNorm")
    x = x * (x.square().mean(-1, keepdim=True) + config.layernorm_epsilon).rsqrt()
    return x * (gamma + config.layernorm_zero_centered_gamma) + beta


def formula(config, x, layer_norm_weight, weight, layer_norm_bias=0, bias=0):
    return norm(config, x, layer_norm_weight, layer_norm_bias) @ weight.T + bias


@probe("norm-linear", "The fused norm and linear gives a wrong output", *NORMS, quick=2, seams=[FUSED_LAYER])
def test_the_output(config):
    layer = fused_layer(config)
    exact, x = randomized(layer), torch.randn(8, 2, 256).add(1).to(layer.weight)
    return {"output": (layer(x)[0], formula(config, x.cpu().double(), **exact))}


LAYER = {"seams": [FUSED_LAYER], "rests_on": [test_the_output]}


@probe("norm-linear", "The fused norm and linear gives wrong gradients", *NORMS, UNFUSED_WGRAD, **LAYER)
def test_the_gradients(config):
    layer = fused_layer(config)
    exact, x = randomized(layer), torch.randn(8, 2, 256).to(layer.weight).requires_grad_()
    wide, upstream = x.detach().cpu().double().requires_grad_(), torch.randn(8, 2, 32).to(x)
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    for _ in range(2):
        layer(x)[0].backward(upstream)
        formula(config, wide, **exact).backward(upstream.cpu().double())
    grads = {name: p.grad for name, p in layer.named_parameters()}
    grads["weight"] = layer.weight.main_grad.to(x) if config.gradient_accumulation_fusion else layer.weight.grad
    return {"x.grad": (x.grad, wide.grad)} | {f"{name}.grad": (grads[name], exact[name].grad) for name in exact}


@probe("norm-linear", "Large activations give a wrong norm", FP16, ways_round="--use-fused-rmsnorm", **LAYER)
def test_rows_whose_squares_are_large(config):
    layer = fused_layer(config)
    exact, x = randomized(layer), torch.randn(8, 2, 256).mul(300).to(layer.weight)
    return {"output": (layer(x)[0], formula(config, x.cpu().double(), **exact))}


@probe("norm-linear", "A fresh fused layer starts from wrong values", "--bf16", NO_BIAS, RMS, seams=[FUSED_LAYER])
def test_a_fresh_layer(config):
    layer, starts = fused_layer(config), {"layer_norm_weight": 1, "layer_norm_bias": 0, "bias": 0}
    seen = {name: (p, torch.full_like(p, starts[name])) for name, p in layer.named_parameters() if name in starts}
    spread = round(layer.weight.float().std().item() / config.init_method_std, 1)
    return seen | {"the weight's spread, in --init-method-std": (spread, 1.0)}


@probe("norm-linear", "A zero-centered gamma does not start from zero", CENTERED, **LAYER)
def test_a_fresh_centered_gamma(config):
    gamma = fused_layer(config).layer_norm_weight
    return {"layer_norm_weight": (gamma, torch.zeros_like(gamma))}


@probe("norm-linear", "Optimizer state from a GPU would be misaligned", "--bf16", RMS, seams=[FUSED_LAYER])
def test_parameters_are_in_transformer_engines_order(config):
    names = [name for name, _ in fused_layer(config).named_parameters()]
    return {"parameters": (names, sorted(names, key=["layer_norm_weight", "layer_norm_bias", "weight", "bias"].index))}


@probe("norm-linear", "The bias is dropped, or both added and returned", "--bf16", **LAYER)
def test_the_bias_is_added_or_returned(config):
    adding, skipping = fused_layer(config), fused_layer(config, skip_bias_add=True)
    _, exact, x = randomized(adding), randomized(skipping), torch.randn(8, 2, 256).to(adding.weight)
    output, bias = skipping(x)
    return {
        "the output under skip_bias_add": (output, formula(config, x.cpu().double(), **exact | {"bias": 0})),
        "the bias under skip_bias_add": (bias, skipping.bias),
        "the bias without skip_bias_add": (adding(x)[1], None),
    }


@probe(
    "norm-linear",
    "Frozen weights give a wrong input gradient",
    "--bf16",
    ways_round="--no-gradient-accumulation-fusion",
    **LAYER,
)
def test_frozen_weights(config):
    layer = fused_layer(config).requires_grad_(False)
    exact, x = randomized(layer), torch.randn(8, 2, 256).to(layer.weight).requires_grad_()
    wide = x.detach().cpu().double().requires_grad_()
    layer(x)[0].sum().backward()
    formula(config, wide, **exact).sum().backward()
    return {"x.grad": (x.grad, wide.grad)}


@probe("norm-linear", "The fused layer is wrong across ranks", TP, f"{TP} --use-ascend-mc2", ranks=2, **LAYER)
def test_tensor_parallelism(config):
    layer, rank = fused_layer(config), torch.distributed.get_rank()
    exact, x = randomized(layer), torch.randn(8, 2, 256).to(layer.weight)
    own, wide = x.chunk(2)[rank].clone().requires_grad_(), x.cpu().double().requires_grad_()
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    output, expected = layer(own)[0], formula(config, wide, **exact)
    (output.float().square().sum() * (rank + 1)).backward()
    (expected.square().sum() * (rank + 1)).backward()
    return {
        "output": (output, expected),
        "weight.grad": (layer.weight.main_grad.to(x), exact["weight"].grad),
        "x.grad": (own.grad, wide.grad.chunk(2)[rank] * 3 / (rank + 1)),  # both ranks hold the same weights
        "the norm is summed over ranks": (getattr(layer.layer_norm_weight, "sequence_parallel", False), True),
    }


@probe(
    "norm-linear",
    "The norm outside a linear layer is wrong",
    *NORMS,
    seams=["megatron.core.extensions.transformer_engine.TENorm"],
    rests_on=[test_the_output],
)
def test_the_norm_alone(config):
    from megatron.core.extensions.transformer_engine import TENorm

    layer = TENorm(config=config, hidden_size=256, eps=config.layernorm_epsilon).to(torch.cuda.current_device())
    exact = randomized(layer.to(config.params_dtype))
    x = torch.randn(8, 2, 256).add(1).to(layer.weight)
    return {"output": (layer(x), norm(config, x.cpu().double(), *exact.values()))}
