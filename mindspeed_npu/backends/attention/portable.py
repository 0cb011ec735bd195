"""Attention's kernels in torch operators.

Shapes: S queries, K keys, B samples, N heads, G key and value heads that divide N, D and V features of a head.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from mindspeed_npu.backends.attention.sight import Sight

# Torch's kernels know documents and windows only as a mask. Beyond this many queries, each call takes that many, and
# only the keys that they can see, so that neither the mask nor the work grows with the square of the sequence.
_QUERIES_PER_MASK = 4096


def attend(query: Tensor, key: Tensor, value: Tensor, sight: Sight, scale: float, dropout: float) -> Tensor:
    """Attends with `query` [S, B, N, D] to `key` [K, B, G, D] and `value` [K, B, G, V], none of them empty.

    Returns [S, B, N, V]. Differentiable, and keeps no scores, nor any mask but `sight.mask`.
    """
    queries, keys = len(query), len(key)
    terms: dict[str, Any] = {"dropout_p": dropout, "scale": scale}
    # A fused kernel would keep a mask, and the plain one the scores. That is the only one with dropout on the CPU.
    rerunning: Any = partial(checkpoint, use_reentrant=False, preserve_rng_state=dropout > 0)
    causal = sight.after == 0 and queries == keys
    if sight.before is None and sight.documents is None and sight.mask is None and (causal or sight.after is None):
        run: Any = partial(_attend, visible=None, is_causal=causal, **terms)
        q, k = query.permute(1, 2, 0, 3), key.permute(1, 2, 0, 3)
        is_fused = _has_fused_kernel(q, k, k, enable_gqa=k.shape[1] != q.shape[1], is_causal=causal, **terms)
        context: Tensor = run(query, key, value) if is_fused else rerunning(run, query, key, value)
        return context

    # Backward builds the mask again, by when the caller may have refilled its tensors. So the documents are copied,
    # and the caller's mask is an argument, which autograd guards.
    sight = sight._replace(documents=None if sight.documents is None else sight.documents.clone())

    def masked(rows: slice, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        columns = sight.reach(queries, keys, rows)
        visible = ~sight._replace(mask=mask).hidden(queries, keys, query.device, rows, columns)
        return _attend(query[rows].to(key.dtype), key[columns], value[columns], visible, **terms).to(query.dtype)

    tiles = [slice(start, start + _QUERIES_PER_MASK) for start in range(0, queries, _QUERIES_PER_MASK)]
    if len(tiles) > 1:
        # Autograd adds up the tiles' gradients in the dtype of the keys and values.
        key, value = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (key, value))
    contexts: list[Tensor] = [rerunning(masked, rows, query, key, value, sight.mask) for rows in tiles]
    return contexts[0] if len(contexts) == 1 else torch.cat(contexts)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, **terms: Any) -> Tensor:
    # Torch's fused kernels want one width. Zeros add nothing to a score.
    widest = max(query.shape[3], value.shape[3])
    q, k, v = (_widened(each, widest).permute(1, 2, 0, 3) for each in (query, key, value))
    if k.shape[1] != q.shape[1] and not _has_fused_kernel(q, k, v, attn_mask=visible, enable_gqa=True, **terms):
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
    context = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=k.shape[1] != q.shape[1], **terms)
    return context.permute(2, 0, 1, 3)[..., : value.shape[3]].contiguous()


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))


def _has_fused_kernel(query: Tensor, key: Tensor, value: Tensor, **terms: Any) -> bool:
    if query.device.type not in ("cpu", "cuda"):
        return False
    # Where the caller has ruled out the plain kernel, torch would raise instead of answering no.
    allows_plain = torch._C._get_math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(True)
    try:
        return bool(torch._fused_sdp_choice(query, key, value, **terms) != SDPBackend.MATH.value)
    finally:
        torch.backends.cuda.enable_math_sdp(allows_plain)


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
