"""A norm followed by a column-parallel linear map: one pass for the norm, and collectives hidden behind matmuls."""

from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.layernorm_linear.checks import check_arguments
from mindspeed_npu.layernorm_linear.norm import NormKind
from mindspeed_npu.layernorm_linear.observed import norm_then_linear
from mindspeed_npu.layernorm_linear.plan import LinearPlan


def norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: str = "rms",
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
    group: ProcessGroup | None = None,
    sequence_parallel: bool = False,
    recompute: bool = False,
) -> Tensor:
    """Returns `linear(norm(x))` for x [..., in] and this rank's rows of the weight, [out / TP, in].

    The norm is computed in fp32 or wider and rounded once. With `sequence_parallel`, x is this rank's part of axis 0,
    the result covers the whole axis, and the norm's gradients are partial sums. Every rank of `group` must pass the
    same shapes. `recompute` frees the normed rows until backward, and changes no bit.
    """
    check_arguments(x, norm_weight, norm_bias, weight, bias, norm, eps, group, sequence_parallel)
    if norm_weight.dtype != x.dtype:
        # Only under autocast. The kernels take a gain in the rows' dtype, or in fp32.
        norm_weight = norm_weight.float()
    kind = NormKind(norm == "layer", float(eps), bool(zero_centered_gamma))
    plan = LinearPlan.over(group, sequence_parallel)
    return norm_then_linear(x, norm_weight, norm_bias, weight, bias, kind, plan, recompute)
