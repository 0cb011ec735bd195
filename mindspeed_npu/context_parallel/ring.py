"""Ring attention: keys and values go round the ranks, each block computed while the next one travels.

Backward sends them round again, followed by their gradients, so a rank keeps only its own. Sums are in fp32.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.backends import ring_attention as kernels
from mindspeed_npu.context_parallel.blocks import Plan


class Ring(NamedTuple):
    """Every `stride`th rank of `group`, this one among them."""

    group: dist.ProcessGroup
    stride: int

    @property
    def size(self) -> int:
        return self.group.size() // self.stride

    @property
    def rank(self) -> int:
        return self.group.rank() // self.stride


def attend(
    query: Tensor, key: Tensor, value: Tensor, ring: Ring, documents: Tensor | None, scale: float, dropout: float
) -> Tensor:
    plan = Plan(ring.size, len(query), documents)
    # A view of the query would keep the whole output of the QKV projection for backward.
    operands = query.contiguous(), torch.cat([key, value], dim=-1)
    context: Tensor = _RingAttention.apply(*operands, ring, plan, scale, dropout)  # type: ignore[no-untyped-call]
    return context


@first_order("ring attention")
class _RingAttention(torch.autograd.Function):
    """`pairs` [T, B, G, D + V] holds each key beside its value."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, pairs: Tensor, ring: Ring, plan: Plan, scale: float, dropout: float) -> Tensor:
        widths = [query.shape[-1], pairs.shape[-1] - query.shape[-1]]
        context = query.new_empty(*query.shape[:3], widths[1], dtype=torch.float32)
        log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        draws = []
        for source, visiting in _round_trip(pairs, ring):
            for queries, keys, ends in plan.blocks(ring.rank, source):
                key, value = visiting[keys].split(widths, dim=-1)
                part, part_log_sums, draw = kernels.attend_block(query[queries], key, value, ends, scale, dropout)
                draws.append(draw)
                if source == ring.rank:
                    context[queries], log_sums[queries] = part, part_log_sums
                else:
                    _merge(context[queries], log_sums[queries], part, part_log_sums)
        context = context.to(query.dtype)
        ctx.save_for_backward(query, pairs, context, log_sums)
        ctx.terms, ctx.draws = (ring, plan, scale, dropout, widths), draws
        return context

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, pairs, context, log_sums = ctx.saved_tensors
        (ring, plan, scale, dropout, widths), draws = ctx.terms, iter(ctx.draws)
        grad_query, sums = torch.zeros_like(query, dtype=torch.float32), None
        for source, visiting in _round_trip(pairs, ring):
            grad_pairs = pairs.new_zeros(pairs.shape, dtype=torch.float32)
            for queries, keys, ends in plan.blocks(ring.rank, source):
                key, value = visiting[keys].split(widths, dim=-1)
                results = context[queries], log_sums[queries], grad[queries]
                of_query, *of_pair = kernels.attend_block_backward(
                    query[queries], key, value, ends, scale, dropout, next(draws), *results
                )
                grad_query[queries] += of_query
                grad_pairs[keys] = torch.cat(of_pair, dim=-1)
            # The sum so far arrives a step behind the keys that it belongs to, and after the last step it is home.
            sums = _Transfer(grad_pairs.add_(sums.arrived()) if sums else grad_pairs, ring)
        assert sums is not None
        return grad_query.to(query.dtype), sums.arrived().to(pairs.dtype), None, None, None, None


def _merge(context: Tensor, log_sums: Tensor, part: Tensor, part_log_sums: Tensor) -> None:
    """In place: the attention over two sets of keys is the mean of each one's, weighted by its softmax's sum."""
    context.lerp_(part.float(), (part_log_sums - log_sums).sigmoid()[..., None])
    log_sums.copy_(torch.logaddexp(log_sums, part_log_sums))


def _round_trip(own: Tensor, ring: Ring) -> Iterator[tuple[int, Tensor]]:
    """Each rank's tensor with that rank, this one's first. The next is under way while the caller works."""
    visiting = own.contiguous()
    for step in range(ring.size):
        transfer = _Transfer(visiting, ring) if step + 1 < ring.size else None
        yield (ring.rank - step) % ring.size, visiting
        if transfer:
            visiting = transfer.arrived()


class _Transfer:
    """Sends a tensor to the next rank, and receives one like it from the rank before."""

    def __init__(self, outgoing: Tensor, ring: Ring) -> None:
        group = ring.group
        self._outgoing, self._incoming = outgoing, torch.empty_like(outgoing)
        after, before = ((group.rank() + step) % group.size() for step in (ring.stride, -ring.stride))
        send = dist.P2POp(dist.isend, self._outgoing, group=group, group_peer=after)
        receive = dist.P2POp(dist.irecv, self._incoming, group=group, group_peer=before)
        self._works = dist.batch_isend_irecv([send, receive])

    def arrived(self) -> Tensor:
        for work in self._works:
            work.wait()
        return self._incoming
