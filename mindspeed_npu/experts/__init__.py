"""The experts of a mixture as two grouped matmuls around one fused activation.

Shapes: T tokens, H hidden width, F inner width, E experts.
"""

from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.experts.checks import check_arguments
from mindspeed_npu.experts.linear import PlainMatmuls, Projection
from mindspeed_npu.experts.observed import observed_run_mlp
from mindspeed_npu.layernorm_linear.plan import autocast

__all__ = ["grouped_mlp"]


@eager
def grouped_mlp(
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    tokens_per_expert: Tensor,
    probs: Tensor | None = None,
    *,
    activation: str = "swiglu",
    recompute: bool = False,
) -> Tensor:
    """Returns `(activation(tokens @ w1[e]) * probs) @ w2[e]`, [T, H], where e is each row's expert.

    `tokens` [T, H] is sorted by expert. `w1` is [E, H, F], or [E, H, 2F] with the gate first for "swiglu" and
    "geglu"; `w2` is [E, F, H]; `probs` [T] may have any float dtype. `tokens_per_expert` is int64 [E], on the host or
    the device; its values are checked only on the host. An expert with no tokens gets zero gradients.

    `recompute` frees the [T, F] activation until backward and changes no bit. There is no second derivative.
    Under autocast the matmuls narrow, and their operands' dtypes may differ, as for torch's.
    """
    tokens, w1, w2 = map(autocast, (tokens, w1, w2))
    check_arguments(tokens, w1, w2, tokens_per_expert, probs, activation)
    matmuls = PlainMatmuls(tokens_per_expert)
    fc1, fc2 = Projection(w1, matmuls), Projection(w2, matmuls)
    return observed_run_mlp(tokens, probs, fc1, fc2, activation, recompute, tokens_per_expert)
