"""The permutation's kernels in torch operators. layout.py has the shapes. No operand is empty.

None waits for the device, and none adds floats in an order that could vary. Experts are sorted as floats, since the
A2 and A3 sort integers on their slow AI CPU.
"""

import torch
from torch import Tensor

from mindspeed_npu.backends.permutation.layout import Permutation, Routing


def sort(probs: Tensor, routing: Routing) -> tuple[Tensor, Permutation]:
    """Returns each row's probability [M], zero in a spare one, and the permutation. `probs` is shaped as `choices`."""
    experts, columns = routing.experts, None
    if routing.is_map:
        ranks, columns = _chosen(routing)
        keys, probs = (experts - ranks).flatten(), probs.gather(1, columns)
    else:
        keys = routing.choices.float().flatten()
        keys.masked_fill_(keys < 0, experts).clamp_(max=experts)
    slots = keys.sort(stable=True).indices
    counts, routed = _counts(keys, routing)
    places = _inverse(slots).view(-1, routing.top_k)
    permutation = Permutation(places, counts, routed, slots // routing.top_k, columns)
    return permutation.zero_spare_(probs.flatten().index_select(0, slots)), permutation


def unsort(grad: Tensor, permutation: Permutation, routing_map: Tensor | None) -> Tensor:
    """The gradient of `sort`'s `probs`, given that of its rows' [M]."""
    places = permutation.places
    by_slot = grad.index_select(0, places.flatten()).view(places.shape)
    if permutation.routed is not None:
        by_slot.masked_fill_(places >= permutation.routed, 0)
    if routing_map is None:
        return by_slot
    columns = permutation.columns
    if columns is None:
        _, columns = _chosen(Routing(routing_map, routing_map.shape[1], places.shape[1]))
    return grad.new_zeros(routing_map.shape).scatter_(1, columns, by_slot)


def gather(tokens: Tensor, permutation: Permutation) -> Tensor:
    """Copies `tokens` [T, H] to their rows [M, H]. Spare rows get zeros."""
    places, sources = permutation.places, permutation.sources
    if sources is None:
        sources = _inverse(places.flatten().long()) // places.shape[1]
    return permutation.zero_spare_(tokens.index_select(0, sources))


def combine(rows: Tensor, permutation: Permutation) -> Tensor:
    """Sums each token's `rows` [M, H] but the spare ones, in fp32 or wider, and rounds once: [T, H]."""
    places = permutation.places
    copies = rows.index_select(0, places.flatten()).view(*places.shape, -1)
    if permutation.routed is not None:
        copies.masked_fill_((places >= permutation.routed)[..., None], 0)
    # With a dtype, autocast leaves the sum alone.
    return copies.sum(1, dtype=rows.dtype)


def _chosen(routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's experts in rising order [T, K], as E less their number and as columns. A free slot has rank 0."""
    descending = torch.arange(routing.experts, 0, -1, dtype=torch.float32, device=routing.choices.device)
    ranks, columns = (routing.choices * descending).topk(routing.top_k)
    return ranks, columns


def _counts(keys: Tensor, routing: Routing) -> tuple[Tensor, Tensor | None]:
    if routing.is_map and routing.full:
        return routing.choices.sum(0), None
    # bincount would wait, to learn its size.
    numbers = keys.int()
    counts = numbers.new_zeros(routing.experts + 1).index_add_(0, numbers, torch.ones_like(numbers))
    spare = counts[-1:]
    counts[-2:-1].add_(spare)
    return counts[:-1].long(), None if routing.full else len(keys) - spare


def _inverse(order: Tensor) -> Tensor:
    """The int32 permutation that undoes the int64 `order`."""
    numbers = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.empty_like(numbers).scatter_(0, order, numbers)
