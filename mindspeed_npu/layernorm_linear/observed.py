"""The norm, with a linear map and alone, as observers see it, whether `norm_linear` or a Megatron layer calls it."""

from typing import Any

from torch import Tensor

from mindspeed_npu import observers
from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.layernorm_linear import fused, norm
from mindspeed_npu.layernorm_linear.norm import NormKind
from mindspeed_npu.layernorm_linear.plan import LinearPlan


@eager
def norm_then_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    kind: NormKind,
    plan: LinearPlan,
    recompute: bool,
) -> Tensor:
    operands = x, norm_weight, norm_bias, weight, bias
    if not observers.is_observed():
        return fused.norm_then_linear(*operands, kind, plan, recompute)
    matmuls = plan.start_matmuls()
    arguments = {
        **_norm_arguments(x, norm_weight, norm_bias, kind),
        "weight": weight,
        "bias": bias,
        "group": plan.group,
        "sequence_parallel": plan.sequence_parallel,
        "recompute": recompute,
        "quantized": matmuls.quantized,
    }
    call = observers.announce("norm_linear", arguments)
    staged = observers.with_stages(call, "linear", matmuls)
    output = fused.norm_then_linear(*operands, kind, plan._replace(start_matmuls=lambda: staged), recompute)
    return observers.conclude(call, observers.follow_backward(call, output))


@eager
def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, kind: NormKind) -> Tensor:
    if not observers.is_observed():
        return norm.normalize(x, weight, bias, kind)
    call = observers.announce("norm", _norm_arguments(x, weight, bias, kind))
    return observers.conclude(call, observers.follow_backward(call, norm.normalize(x, weight, bias, kind)))


def _norm_arguments(x: Tensor, weight: Tensor, bias: Tensor | None, kind: NormKind) -> dict[str, Any]:
    return {
        "x": x,
        "norm_weight": weight,
        "norm_bias": bias,
        "norm": "layer" if kind.subtract_mean else "rms",
        "eps": kind.eps,
        "zero_centered_gamma": kind.zero_centered,
    }
