"""Builds single Megatron layers inside a rank."""

from contextlib import contextmanager

import torch
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from conformance.training import Layout, Model, Run, enable, transformer_config, use_layout
from mindspeed_npu.megatron.layernorm_linear import LayerNormColumnParallelLinear


@contextmanager
def building(subject, layout=None, model=None, **options):
    """Yields the config, with groups and seeds ready. `options` hold only inside, as what is built must keep them."""
    run = Run(layout or Layout(), model or Model())
    enable(subject, **options)
    try:
        use_layout(run.layout)
        torch.manual_seed(0)
        model_parallel_cuda_manual_seed(0)
        yield transformer_config(run)
    finally:
        enable(subject)


def fused_layer(config, width=8, out=8, **keywords):
    return LayerNormColumnParallelLinear(width, out, config=config, init_method=config.init_method, **keywords)


def layer_for(subject, case, options=None, config=None, **keywords):
    """The layer that computes a `Sharded` case on the whole world, and its input and upstream gradient."""
    share, world = case.share, torch.distributed.group.WORLD
    layout = Layout(tp=world.size(), sequence_parallel=case.sequence_parallel)
    formula = {"layernorm_epsilon": share.eps, "layernorm_zero_centered_gamma": share.zero_centered_gamma}
    norm = "LayerNorm" if share.norm == "layer" else "RMSNorm"
    model = Model(heads=8, norm=norm, dtype=share.dtype, config={**formula, **(config or {})})
    with building(subject, layout, model, **(options or {})) as built:
        layer = fused_layer(built, share.width, share.out * world.size(), bias="bias" not in share.absent, **keywords)
    if share.recompute:
        layer.enable_recompute_norm()
    inputs, upstream = case.part(world)
    for name, parameter in parameters_of(layer).items():
        parameter.data.copy_(inputs[name])
        parameter.requires_grad_(name not in share.frozen)
    return layer, subject.place(inputs["x"]).requires_grad_("x" not in share.frozen), subject.place(upstream)


def parameters_of(layer):
    """Under the names of `norm_linear`'s arguments."""
    return {name.removeprefix("layer_"): parameter for name, parameter in layer.named_parameters()}


def run_layer(layer, x, upstream):
    """The results, as `differentiate` names them."""
    output, _ = layer(x)
    if output.requires_grad:
        output.backward(upstream)
    leaves = {name: leaf for name, leaf in {"x": x, **parameters_of(layer)}.items() if leaf.requires_grad}
    grads = {f"{name}.grad": None if leaf.grad is None else leaf.grad.cpu() for name, leaf in leaves.items()}
    return {"output": output.detach().cpu(), **grads}
