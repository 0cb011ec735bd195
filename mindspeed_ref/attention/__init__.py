"""Attention with all its scores, rotary positions, and SwiGLU.

Shapes: S queries, K keys, B samples, N heads, G key and value heads that divide N, D and V features of a head.
"""

import torch
from torch import Tensor
from torch.nn import functional

from mindspeed_ref.attention.checks import check_attend, check_rotate, check_swiglu

__all__ = ["attend", "rotate", "swiglu"]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    documents: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Returns `dropout(softmax(scale * query @ key.T)) @ value`, [S, B, N, V], over the keys that each query sees.

    `query` is [S, B, N, D], `key` [K, B, G, D] and `value` [K, B, G, V]. `scale` defaults to 1 / sqrt(D). The last
    query's place is the last key. A query sees the keys that all of these allow, and its result is unspecified if
    there is none:

    - `causal`: none after its place.
    - `window`: from `window[0]` before its place to `window[1]` after it.
    - `documents`, integers [B, S] on the host: those in its own run of equal numbers.
    - `mask`, bool [B or 1, N or 1, S, K]: those where it is false.
    """
    check_attend(query, key, value, causal, window, documents, mask, scale, dropout)
    (queries, _, heads, width), keys = query.shape, len(key)
    ahead = torch.arange(keys, device="cpu") - torch.arange(keys - queries, keys, device="cpu")[:, None]
    hidden = (ahead > 0) & causal
    if window is not None:
        hidden = hidden | (ahead < -min(window[0], keys)) | (ahead > min(window[1], keys))
    if documents is not None:
        run = (documents.diff(prepend=documents[:, :1]) != 0).cumsum(1)
        hidden = hidden | (run[:, None, :, None] != run[:, None, None, :])
    hidden = hidden.to(query.device) if mask is None else hidden.to(query.device) | mask

    key, value = (each.repeat_interleave(heads // each.shape[2], dim=2) for each in (key, value))
    scores = torch.einsum("sbnd,kbnd->bnsk", query, key) * (width**-0.5 if scale is None else scale)
    weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
    return torch.einsum("bnsk,kbnv->sbnv", functional.dropout(weights, dropout), value).contiguous()


def rotate(x: Tensor, angles: Tensor, *, interleaved: bool = False, scale: float = 1.0) -> Tensor:
    """Turns the first 2P features of `x` [S, B, N, D] in pairs by `angles` [S, B or 1, 1, P], and scales them.

    A pair is two neighbours if `interleaved`, and else lies P apart. `angles` is fp32 or fp64, and gets no gradient.
    """
    check_rotate(x, angles, scale)
    pairs = angles.shape[-1]
    cos, sin = (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)
    turning, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else (turning[..., :pairs], turning[..., pairs:])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), rest], dim=-1)


def swiglu(x: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, [..., F], for `x` [..., 2F] with the gate first."""
    check_swiglu(x)
    gate, up = x.tensor_split(2, dim=-1)
    return functional.silu(gate) * up
