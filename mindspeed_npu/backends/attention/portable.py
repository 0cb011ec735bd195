"""Attention's kernels in torch operators.

Shapes: S queries, K keys, B samples, N heads, G key and value heads that divide N, D and V features of a head.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from mindspeed_npu.backends.attention.sight import Sight


def attend(query: Tensor, key: Tensor, value: Tensor, sight: Sight, scale: float, dropout: float) -> Tensor:
    """Attends with `query` [S, B, N, D] to `key` [K, B, G, D] and `value` [K, B, G, V], none of them empty.

    Returns [S, B, N, V]. Differentiable, and keeps no scores, nor any mask but `sight.mask`.
    """
    queries, keys, width = len(query), len(key), value.shape[-1]
    causal = sight.after == 0 and queries == keys
    needs_mask = any(term is not None for term in (*sight._replace(after=None), None if causal else sight.after))
    terms: dict[str, Any] = {"dropout_p": dropout, "is_causal": causal and not needs_mask, "scale": scale}

    def run(*operands: Tensor) -> Tensor:
        # Torch's fused kernels want one width. Zeros add nothing to a score.
        widest = max(each.shape[-1] for each in operands)
        q, k, v = (_widened(each, widest).permute(1, 2, 0, 3) for each in operands)
        visible = ~sight.hidden(queries, keys, q.device) if needs_mask else None
        grouped = k.shape[1] != q.shape[1]
        if grouped and not _has_fused_kernel(q, k, v, attn_mask=visible, enable_gqa=True, **terms):
            k, v, grouped = *(each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v)), False
        context = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=grouped, **terms)
        return context.permute(2, 0, 1, 3)[..., :width].contiguous()

    q, k = query.permute(1, 2, 0, 3), key.permute(1, 2, 0, 3)
    if not needs_mask and _has_fused_kernel(q, k, k, enable_gqa=k.shape[1] != q.shape[1], **terms):
        return run(query, key, value)
    # A fused kernel would keep the mask, and the plain one the scores. That is the only one with dropout on the CPU.
    context: Tensor = checkpoint(run, query, key, value, use_reentrant=False, preserve_rng_state=dropout > 0)
    return context


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))


def _has_fused_kernel(query: Tensor, key: Tensor, value: Tensor, **terms: Any) -> bool:
    if query.device.type not in ("cpu", "cuda"):
        return False
    return bool(torch._fused_sdp_choice(query, key, value, **terms) != SDPBackend.MATH.value)


def rotate(x: Tensor, angles: Tensor, interleaved: bool, scale: float) -> Tensor:
    """Turns each pair of features of `x` [S, B, N, 2P] by `angles` [S, B or 1, 1, P], and scales it.

    A pair is two neighbours if `interleaved`, and else lies P apart.
    """
    cos, sin = rotary_tables(angles, interleaved, scale, x.dtype)
    if interleaved:
        quarter_turn = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = x.chunk(2, dim=-1)
        quarter_turn = torch.cat([-second, first], dim=-1)
    return quarter_turn.mul_(sin).addcmul_(x, cos)


def rotary_tables(angles: Tensor, interleaved: bool, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scaled cosine and sine for each feature, [S, B or 1, 1, 2P]."""
    cos, sin = ((table if scale == 1 else table * scale).to(dtype) for table in (angles.cos(), angles.sin()))
    axis = -1 if interleaved else -2
    return torch.stack([cos, cos], axis).flatten(-2), torch.stack([sin, sin], axis).flatten(-2)
