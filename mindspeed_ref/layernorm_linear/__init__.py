"""A norm followed by a column-parallel linear map."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_ref.layernorm_linear.checks import check_arguments
from mindspeed_ref.layernorm_linear.collectives import Gather, Replicate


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
    the result covers the whole axis, and the norm's gradients are partial sums. `recompute` changes no value.
    """
    check_arguments(x, norm_weight, norm_bias, weight, bias, norm, eps, group, sequence_parallel)
    wide = torch.promote_types(x.dtype, torch.float32)

    rows = x.to(wide)
    if norm == "layer":
        rows = rows - rows.mean(-1, keepdim=True)
    gain = norm_weight.to(wide) + 1 if zero_centered_gamma else norm_weight.to(wide)
    normed = rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt() * gain
    if norm_bias is not None:
        normed = normed + norm_bias.to(wide)
    normed = normed.to(x.dtype)

    if group is not None:
        normed = (Gather if sequence_parallel else Replicate).apply(normed, group)  # type: ignore[no-untyped-call]
    return F.linear(normed, weight, bias)
