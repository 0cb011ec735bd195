"""Two projections around the activation, which can be recomputed."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.backends import experts as kernels
from mindspeed_npu.experts.linear import Projection
from mindspeed_npu.recompute import CheckpointWithoutOutput


def run_mlp(
    tokens: Tensor,
    probs: Tensor | None,
    fc1: Projection,
    fc2: Projection,
    activation: str,
    recompute: bool,
    keeps_fp8: bool = False,
) -> Tensor:
    """`grouped_mlp` on arguments that are known to be right, with the projections of the caller's choice.

    With `keeps_fp8`, backward sees the activation's input rounded to E4M3.
    """
    hidden = fc1(tokens)
    # The activation's input replaces its output only if backward would otherwise keep both.
    input_is_kept = hidden.requires_grad or (probs is not None and probs.requires_grad)
    if not (recompute and input_is_kept and fc2.weight.requires_grad):
        return fc2(_Activate.apply(hidden, probs, activation, keeps_fp8))  # type: ignore[no-untyped-call]
    checkpoint = CheckpointWithoutOutput()
    output = fc2(checkpoint.checkpoint(_Activate.apply, hidden, probs, activation, keeps_fp8))
    checkpoint.discard_output_and_register_recompute(output)
    return output


@first_order("grouped_mlp")
class _Activate(torch.autograd.Function):
    """The activation times the probability. It keeps only its inputs, where torch's operators keep every step."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, probs: Tensor | None, activation: str, keeps_fp8: bool) -> Tensor:
        ctx.save_for_backward(hidden.to(torch.float8_e4m3fn) if keeps_fp8 else hidden, probs)
        ctx.activation = activation
        if not hidden.numel():
            return hidden.new_empty(hidden.shape[0], hidden.shape[1] // (2 if activation in kernels.GATED else 1))
        return kernels.activate(hidden, probs, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, probs = ctx.saved_tensors
        hidden = hidden.to(grad.dtype)
        if not hidden.numel():
            return torch.empty_like(hidden), None if probs is None else torch.zeros_like(probs), None, None
        return *kernels.activate_backward(grad, hidden, probs, ctx.activation), None, None
