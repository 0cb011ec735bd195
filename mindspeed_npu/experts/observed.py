"""`run_mlp` as observers see it, whether `grouped_mlp` or a Megatron layer calls it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from mindspeed_npu import observers
from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.experts.linear import Projection
from mindspeed_npu.experts.mlp import run_mlp


@eager
def observed_run_mlp(
    tokens: Tensor,
    probs: Tensor | None,
    fc1: Projection,
    fc2: Projection,
    activation: str,
    recompute: bool,
    tokens_per_expert: Tensor | None,
    keeps_fp8: bool = False,
) -> Tensor:
    """`tokens_per_expert` is None where the projections carry the tokens to other ranks' experts."""
    run = partial(run_mlp, tokens, probs, activation=activation, recompute=recompute, keeps_fp8=keeps_fp8)
    return observed_mlp(run, tokens, probs, fc1, fc2, activation, recompute, tokens_per_expert)


def observed_mlp(
    run: Callable[[Projection, Projection], Tensor],
    tokens: Tensor,
    probs: Tensor | None,
    fc1: Projection,
    fc2: Projection,
    activation: str | None,
    recompute: bool,
    tokens_per_expert: Tensor | None,
) -> Tensor:
    """Returns `run(fc1, fc2)`. `activation` is None where the model's own code lies between them."""
    if not observers.is_observed():
        return run(fc1, fc2)
    arguments = {
        "tokens": tokens,
        "w1": fc1.stacked(fc1.weight),
        "w2": fc2.stacked(fc2.weight),
        "tokens_per_expert": tokens_per_expert,
        "probs": probs,
        "activation": activation,
        "recompute": recompute,
        "quantized": fc1.matmuls.quantized or fc2.matmuls.quantized,
    }
    call = observers.announce("grouped_mlp", arguments)
    fc1 = replace(fc1, matmuls=observers.with_stages(call, "fc1", fc1.matmuls))
    fc2 = replace(fc2, matmuls=observers.with_stages(call, "fc2", fc2.matmuls))
    return observers.conclude(call, run(fc1, fc2))
