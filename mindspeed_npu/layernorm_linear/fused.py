"""Joins the two halves, for `norm_linear` and for the Megatron layer. The arguments are taken to be valid."""

from torch import Tensor

from mindspeed_npu.layernorm_linear.column import column_linear
from mindspeed_npu.layernorm_linear.norm import NormKind, normalize
from mindspeed_npu.layernorm_linear.plan import LinearPlan, autocast
from mindspeed_npu.recompute import CheckpointWithoutOutput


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
    """Keeps x, one or two statistics a row and, unless they are recomputed, this rank's normed rows."""

    def normed(x: Tensor) -> Tensor:
        return autocast(normalize(x, norm_weight, norm_bias, kind))

    # Only the weight's gradient needs the normed rows, so a frozen weight leaves nothing to free.
    if not (recompute and weight.requires_grad):
        return column_linear(normed(x), weight, bias, plan)
    checkpoint = CheckpointWithoutOutput()
    y = column_linear(checkpoint.checkpoint(normed, x), weight, bias, plan)
    checkpoint.discard_output_and_register_recompute(y)
    return y
