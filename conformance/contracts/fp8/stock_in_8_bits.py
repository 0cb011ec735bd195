"""Stock Megatron with the reference's rounding around its own matmuls: how far 8-bit training may be from fp32."""

from dataclasses import replace
from functools import partial, wraps

import torch
from megatron.core.tensor_parallel import layers

import mindspeed_ref.fp8 as reference
from conformance.training import Job
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.fp8 import recipe_of
from mindspeed_npu.megatron.patches import instead


def with_its_baseline(subject, run):
    """The job of `run`, and stock's, which rounds to 8 bits if `run` does."""
    job, stock = Job(subject, run), Job(subject, replace(run, options={}))
    if "fp8_format" in run.options:
        round_operands(stock, recipe_of(job.config, Options(**run.options)))
    return job, stock


def round_operands(job, recipe):
    """Rounds the inputs, weights and output gradients of those linear layers of a stock job that ours replace."""
    rounding = reference.QuantizedDense(recipe)
    for model in job.models:
        for name, module in model.named_modules():
            is_expert = ".local_experts." in name and name.endswith(("linear_fc1", "linear_fc2"))
            if is_expert or name.endswith(("self_attention.linear_qkv", "mlp.linear_fc1")):
                module.forward = partial(_rounded_forward, module.forward, rounding)


def _rounded_forward(forward, rounding, *args):
    def rounded(linear):
        # Megatron keeps a mark on the function, and finds it by the function's name.
        return wraps(linear)(partial(_rounded_linear, linear, rounding))

    names = ("linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight")
    with instead(layers, **{name: rounded(getattr(layers, name)) for name in names}):
        return forward(*args)


def _rounded_linear(linear, rounding, input, weight, **keywords):
    def rounded(role, x):
        return rounding.rounded(x.cpu().flatten(0, -2), role, -1).view(x.shape).to(x)

    input, weight = _Round.apply(input, partial(rounded, "input")), _Round.apply(weight, partial(rounded, "weight"))
    # The rounded weight has no main_grad.
    output = linear(input=input, weight=weight, **{**keywords, "gradient_accumulation_fusion": False})
    if output.requires_grad:
        output.register_hook(partial(rounded, "grad"))
    return output


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rounded):
        return rounded(x)

    @staticmethod
    def backward(ctx, grad):
        return grad, None
