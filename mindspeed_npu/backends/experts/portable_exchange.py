"""Matmuls fused with the collectives that bring tokens to their experts and back, at a fixed capacity.

At home a rank holds `[EP, E, C]` rows: for each expert of each rank, a capacity. At the experts it holds
`[E, TP, EP, C]` rows: for each of its experts, every rank's. Local experts go in stages, so that one stage travels
while another is multiplied.

Shapes: E local experts, C capacity, K and N features.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.backends.ring import apply_and_reduce_scatter, gather_and_apply

_STAGES = 4


class Exchange(NamedTuple):
    """Who takes part. `top_k` changes no value, but the vendor's operators have a limit on it."""

    ep_group: dist.ProcessGroup
    tp_group: dist.ProcessGroup
    top_k: int


def exchange_matmul(x: Tensor, weight: Tensor, exchange: Exchange) -> tuple[Tensor, Tensor]:
    """All-to-all, all-gather, matmul. Returns the product with `weight` [E, K, N], and the rows that arrived."""
    experts, depth, columns = weight.shape
    ep_size, tp_size = exchange.ep_group.size(), exchange.tp_group.size()
    flights = [_send(stage, exchange) for stage in x.reshape(ep_size, experts, -1, depth).chunk(_STAGES, dim=1)]
    arrived = x.new_empty(experts, tp_size, len(x) // experts, depth)
    product = x.new_empty(*arrived.shape[:3], columns)
    stages = zip(flights, weight.chunk(_STAGES), arrived.chunk(_STAGES), product.chunk(_STAGES), strict=True)
    for flight, own_weight, own_arrived, own_product in stages:
        part = flight.wait().transpose(0, 1).flatten(1, 2)[None]
        results, whole = gather_and_apply(part, partial(_multiply, own_weight), exchange.tp_group)
        own_arrived.copy_(whole.transpose(0, 1))
        own_product.copy_(results.transpose(0, 1))
    return product.flatten(0, 2), arrived.flatten(0, 2)


def matmul_exchange(x: Tensor, weight: Tensor, exchange: Exchange) -> Tensor:
    """Matmul, reduce-scatter, all-to-all. Returns this rank's rows of the product, summed over TP."""
    experts, depth, _ = weight.shape
    rows = x.reshape(experts, exchange.tp_group.size(), -1, depth)
    flights = []
    for own_rows, own_weight in zip(rows.chunk(_STAGES), weight.chunk(_STAGES), strict=True):
        total = apply_and_reduce_scatter(own_rows.transpose(0, 1), partial(_multiply, own_weight), exchange.tp_group)
        flights.append(_send(total[0].unflatten(1, (exchange.ep_group.size(), -1)).transpose(0, 1), exchange))
    return torch.cat([flight.wait() for flight in flights], dim=1).flatten(0, 2)


def _multiply(weight: Tensor, part: Tensor) -> Tensor:
    # With `out`, autocast leaves the dtype alone.
    return torch.bmm(part[0], weight, out=part.new_empty(*part.shape[1:3], weight.shape[2]))[None]


class _Flight(NamedTuple):
    outgoing: Tensor
    incoming: Tensor
    work: Any

    def wait(self) -> Tensor:
        self.work.wait()
        return self.incoming


def _send(by_peer: Tensor, exchange: Exchange) -> _Flight:
    outgoing, incoming = by_peer.contiguous(), by_peer.new_empty(by_peer.shape)
    return _Flight(
        outgoing, incoming, dist.all_to_all_single(incoming, outgoing, group=exchange.ep_group, async_op=True)
    )
