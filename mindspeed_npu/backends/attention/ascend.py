"""Attention's kernels on the vendor's operators."""

import torch.nn.functional as F
import torch_npu
from torch import Tensor

from mindspeed_npu.backends.ascend_operators import objection
from mindspeed_npu.backends.dispatch import unless


# Outside these limits torch_npu would go to the plain kernel without a word, and keep the scores.
@unless(lambda query, key, value, *_: objection("npu_fusion_attention", query, key, value))
def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    grouped = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, visible, dropout, causal, scale=scale, enable_gqa=grouped)


def _against_rotating(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> str | None:
    return objection("npu_rotary_mul (interleaved)" if interleaved else "npu_rotary_mul", x, cos, sin)


@unless(_against_rotating)
def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    # Without the mode where it is the default, for releases of torch_npu that have no other.
    turned: Tensor = torch_npu.npu_rotary_mul(x.contiguous(), cos, sin, *(["interleave"] if interleaved else []))
    return turned
