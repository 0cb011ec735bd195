"""A collective cut into one chunk a rank, so that each chunk's product is computed while the next chunk travels.

`product` is any function that treats the entries of axis 0 independently, and returns a new tensor.
"""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor


def gather_and_apply(
    part: Tensor, product: Callable[[Tensor], Tensor], group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Returns `product(whole)` and `whole`, which is every rank's `part` joined along axis 0."""
    size, rank = group.size(), group.rank()
    parts = part.new_empty(size, *part.shape)
    parts[rank] = part
    for step in range(size):
        here, next_here = (rank - step) % size, (rank - step - 1) % size
        transfers = _pass_on(parts[here], parts[next_here], group) if step + 1 < size else []
        chunk = product(parts[here])
        if step == 0:
            results = chunk.new_empty(size, *chunk.shape)
        results[here] = chunk
        _finish(transfers)
    return results.flatten(0, 1), parts.flatten(0, 1)


def apply_and_reduce_scatter(whole: Tensor, product: Callable[[Tensor], Tensor], group: dist.ProcessGroup) -> Tensor:
    """Returns this rank's part, along axis 0, of the sum of every rank's `product(whole)`."""
    size, rank = group.size(), group.rank()
    parts = whole.tensor_split(size)
    # A part's sum starts just after its owner, and so ends there.
    total = product(parts[(rank - 1) % size]).contiguous()
    for step in range(1, size):
        received = total.new_empty(total.shape)
        transfers = _pass_on(total, received, group)
        chunk = product(parts[(rank - 1 - step) % size])
        _finish(transfers)
        total = received.add_(chunk)
    return total


def _pass_on(outgoing: Tensor, incoming: Tensor, group: dist.ProcessGroup) -> list[dist.Work]:
    if outgoing.numel() == 0:
        return []
    size, rank = group.size(), group.rank()
    send = dist.P2POp(dist.isend, outgoing, group=group, group_peer=(rank + 1) % size)
    receive = dist.P2POp(dist.irecv, incoming, group=group, group_peer=(rank - 1) % size)
    return dist.batch_isend_irecv([send, receive])


def _finish(transfers: list[dist.Work]) -> None:
    for transfer in transfers:
        transfer.wait()
