"""The experts of a mixture as two grouped matmuls around one fused activation.

Shapes: T tokens, H hidden width, F inner width, E experts, K experts a token.
"""

from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.backends.permutation import Routing
from mindspeed_npu.experts.checks import check_arguments, check_block
from mindspeed_npu.experts.linear import PlainMatmuls, Projection
from mindspeed_npu.experts.observed import observed_run_mlp
from mindspeed_npu.experts.permutation import Origin, permute, unpermute
from mindspeed_npu.layernorm_linear.plan import autocast

__all__ = ["grouped_mlp", "moe_block"]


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


@eager
def moe_block(
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    routing: Tensor,
    probs: Tensor,
    *,
    top_k: int | None = None,
    activation: str = "swiglu",
    recompute: bool = False,
) -> Tensor:
    """Returns for each of `tokens` [T, H] the sum over its experts e of `(activation(token @ w1[e]) * prob) @ w2[e]`.

    `routing` is int32 or int64 [T, K], in which a number outside 0 to E - 1 means no expert. Or it is a bool map
    [T, E], and `top_k` the most experts that a token has, which is checked only on the host. `probs` has the shape of
    `routing`; where there is no expert it is ignored, and gets a zero gradient. All else is as for `grouped_mlp`.

    Backward keeps `tokens` and no copy of them. No sum's order varies from run to run.
    """
    tokens, w1, w2 = map(autocast, (tokens, w1, w2))
    slots = check_block(tokens, w1, w2, routing, probs, top_k, activation)
    rows, row_probs, permutation = permute(tokens, probs, Routing(routing, len(w1), slots))
    matmuls = PlainMatmuls(permutation.counts)
    fc1 = Projection(w1, matmuls.suited_to(w1), origin=Origin(tokens, permutation))
    fc2 = Projection(w2, matmuls.suited_to(w2))
    outputs = observed_run_mlp(rows, row_probs, fc1, fc2, activation, recompute, permutation.counts)
    del rows
    return unpermute(outputs, permutation)
