"""Attention's kernels in torch operators.

Shapes: B samples, N heads, G key and value heads that divide N, S queries, K keys, D features of a head.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint


def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    """Attends with `query` [B, N, S, D] to `key` and `value` [B, G, K, D]. Differentiable, and keeps no scores.

    `visible` [B or 1, N or 1, S, K] is true where a query may see a key. It excludes `causal`.
    """
    terms: dict[str, Any] = {"attn_mask": visible, "dropout_p": dropout, "is_causal": causal, "scale": scale}
    grouped = key.shape[1] != query.shape[1]
    if _has_fused_kernel(query, key, value, enable_gqa=grouped, **terms):
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=grouped, **terms)

    def with_repeated_groups(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        return F.scaled_dot_product_attention(query, key, value, **terms)

    # Torch's plain kernel would keep the scores. It is the only one with dropout on the CPU.
    context: Tensor = checkpoint(with_repeated_groups, query, key, value, use_reentrant=False)
    return context


def _has_fused_kernel(query: Tensor, key: Tensor, value: Tensor, **terms: Any) -> bool:
    if query.device.type not in ("cpu", "cuda"):
        return False
    return bool(torch._fused_sdp_choice(query, key, value, **terms) != SDPBackend.MATH.value)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns each pair of features of `x` [S, B, N, D] by the angle of `cos` and `sin` [S, B or 1, 1, D].

    A pair is two neighbours if `interleaved`, and else lies D / 2 apart.
    """
    if interleaved:
        quarter_turn = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = x.chunk(2, dim=-1)
        quarter_turn = torch.cat([-second, first], dim=-1)
    return quarter_turn.mul_(sin).addcmul_(x, cos)
