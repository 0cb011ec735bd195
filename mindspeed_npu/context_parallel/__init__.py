"""Causal attention over a sequence that is split among ranks. Its formula is `attend` on the whole sequence.

Shapes: S tokens of a whole sequence, T of them on one rank, B samples, N heads, G key and value heads that divide N,
D and V features of a head.
"""

import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.attention import attend
from mindspeed_npu.attention.checks import check_terms
from mindspeed_npu.context_parallel import ring, ulysses
from mindspeed_npu.context_parallel.shares import share_of

__all__ = ["attend_across", "share_of"]


def attend_across(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: dist.ProcessGroup,
    *,
    ulysses_degree: int = 1,
    documents: Tensor | None = None,
    window: tuple[int, int] | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`query` [T, B, N, D], `key` [T, B, G, D] and `value` [T, B, G, V] give [T, B, N, V]: each this rank's `share_of`.

    Teams of `ulysses_degree` neighbouring ranks trade their tokens for heads, and keys and values then go round a ring
    of the teams. So 1 is ring attention, and the size of `group` is Ulysses. Only that takes a `window`.
    `documents` [B, S] is whole and on the host, as for `attend`. Collective, and so is its backward.
    Dropout draws from the device's generator, so seed that differently on each rank.
    """
    _check(query, key, value, group.size(), ulysses_degree, documents, window)
    check_terms(scale, dropout)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if ulysses_degree > 1:
        query, key, value = ulysses.tokens_for_heads(query, key, value, group, ulysses_degree)
    if ulysses_degree == group.size():
        context = attend(query, key, value, documents=documents, window=window, scale=scale, dropout=dropout)
    else:
        context = ring.attend(query, key, value, ring.Ring(group, ulysses_degree), documents, scale, dropout)
    return ulysses.heads_for_tokens(context, group, ulysses_degree) if ulysses_degree > 1 else context


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranks: int,
    degree: int,
    documents: Tensor | None,
    window: tuple[int, int] | None,
) -> None:
    """Only what is the same on every rank, so that all of them stop."""
    shapes = f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
    if {query.dim(), key.dim(), value.dim()} != {4} or not (query.numel() and key.numel() and value.numel()):
        raise ValueError(f"{shapes} must each be [tokens, samples, heads, features], and not empty")
    tokens, samples, heads, width = query.shape
    groups = key.shape[2]
    if key.shape != (tokens, samples, groups, width) or value.shape[:3] != key.shape[:3] or heads % groups:
        raise ValueError(f"{shapes} do not fit together")
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(f"query, key and value must have one dtype, not {query.dtype}, {key.dtype} and {value.dtype}")
    if tokens % 2:
        raise ValueError(f"query has {tokens} tokens on each of {ranks} ranks: pad to a multiple of {2 * ranks} in all")
    if degree < 1 or ranks % degree or heads % degree:
        raise ValueError(f"ulysses_degree is {degree}, but must divide both the {ranks} ranks and the {heads} heads")
    if window is not None and degree != ranks:
        raise ValueError(f"window needs a ulysses_degree of all {ranks} ranks, not {degree}")
    whole = (samples, tokens * ranks)
    if documents is not None and (documents.shape != whole or documents.device.type != "cpu"):
        raise ValueError(
            f"documents must be {list(whole)}, for whole sequences, and on the host: "
            f"it is {list(documents.shape)} on {documents.device}"
        )
