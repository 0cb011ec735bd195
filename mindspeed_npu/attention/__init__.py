"""Attention that keeps no scores, and rotary positions and SwiGLU in one kernel each.

Shapes: S queries, K keys, B samples, N heads, G key and value heads that divide N, D and V features of a head.
"""

import torch
from torch import Tensor

from mindspeed_npu.attention.checks import check_operands, check_sight, check_terms
from mindspeed_npu.attention.pointwise import rotate, swiglu
from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.backends import attention as kernels
from mindspeed_npu.layernorm_linear.plan import autocast

__all__ = ["attend", "rotate", "sight_of", "swiglu"]


@eager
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

    Without `mask`, what is kept for backward is linear in S and K. It never waits for the device, and there is no
    second derivative.
    """
    query, key, value = map(autocast, (query, key, value))
    check_operands(query, key, value)
    sight = sight_of(query, key, causal, window, documents, mask)
    check_terms(scale, dropout)
    if not (query.numel() and value.numel()):
        # The kernels take no empty operand. The sums give each a gradient of zeros.
        nothing = torch.stack([each[:0].sum() for each in (query, key, value)]).sum().to(query.dtype)
        return nothing.expand(*query.shape[:3], value.shape[3]).clone()
    # A view would keep all that it is part of, such as the output of the QKV projection.
    query, key, value = (each.contiguous() for each in (query, key, value))
    return kernels.attend(query, key, value, sight, query.shape[3] ** -0.5 if scale is None else scale, dropout)


def sight_of(
    query: Tensor,
    key: Tensor,
    causal: bool,
    window: tuple[int, int] | None,
    documents: Tensor | None,
    mask: Tensor | None,
) -> kernels.Sight:
    """Checks these arguments of `attend`, and drops each limit that hides nothing, so that the plainest kernel runs."""
    check_sight(query, key, causal, window, documents, mask)
    before, after = window or (len(key), len(query))
    after = 0 if causal else after
    return kernels.Sight(
        before if before < len(key) - 1 else None,
        after if after < len(query) - 1 else None,
        documents if documents is not None and (documents != documents[:, :1]).any() else None,
        mask,
    )
