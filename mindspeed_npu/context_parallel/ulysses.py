"""Ulysses: a team of U neighbouring ranks trades a share of the tokens, with all heads, for the reverse.

A team's chunks adjoin, so together they are one rank's share in a ring that is U times smaller.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.context_parallel import shares


def tokens_for_heads(
    query: Tensor, key: Tensor, value: Tensor, group: dist.ProcessGroup, degree: int
) -> tuple[Tensor, Tensor, Tensor]:
    """[T, B, N, D] as [U T, B, N / U, D], all three in one exchange."""
    # A key head whose queries go to several ranks goes to each of them.
    copies = degree // math.gcd(key.shape[2], degree)
    key, value = (each.unsqueeze(3).expand(-1, -1, -1, copies, -1) for each in (key, value))
    parts = [each.reshape(*each.shape[:2], degree, -1).movedim(2, 0) for each in (query, key, value)]
    arrived = shares.join(_exchanged(torch.cat(parts, dim=-1), group))
    q, k, v = (
        part.reshape(*part.shape[:2], -1, like.shape[-1]).contiguous()
        for part, like in zip(arrived.split([p.shape[-1] for p in parts], -1), (query, key, value), strict=True)
    )
    return q, k, v


def heads_for_tokens(context: Tensor, group: dist.ProcessGroup, degree: int) -> Tensor:
    """[U T, B, N / U, V] as [T, B, N, V]."""
    return _exchanged(shares.split(context, degree), group).movedim(0, 2).flatten(2, 3).contiguous()


def _exchanged(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sends `parts[i]` to member i of this rank's team, and returns in its place what that member sent."""
    arrived: Tensor = _Exchange.apply(parts, group)  # type: ignore[no-untyped-call]
    return arrived


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, degree = group, len(parts)
        # Nothing for the other teams, which spares a process group for each.
        counts = [int(rank // degree == group.rank() // degree) for rank in range(group.size())]
        sizes = None if all(counts) else counts
        arrived = parts.new_empty(parts.shape)
        dist.all_to_all_single(arrived, parts.contiguous(), sizes, sizes, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _exchanged(grad, ctx.group), None
