"""The forward step of supervised fine-tuning. Every rank has read the whole microbatch itself."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from megatron.core import parallel_state
from torch import Tensor

from mindspeed_npu.megatron.versions import loop as by_release


def forward_step(
    per_token_loss: bool, batches: Iterator[dict[str, Tensor]], model: Callable[..., Tensor]
) -> tuple[Tensor, Callable[[Tensor], object]]:
    batch = next(batches)
    tokens, positions, labels, loss_mask = (
        _own_share(batch[name]).cuda(non_blocking=True) for name in ("tokens", "position_ids", "labels", "loss_mask")
    )
    output = model(tokens, positions, batch.get("documents"), labels=labels, loss_mask=loss_mask)
    return output, partial(_summed_loss if per_token_loss else _mean_loss, loss_mask, int(batch["loss_mask"].sum()))


def _own_share(whole: Tensor) -> Tensor:
    """Megatron's layout under context parallelism."""
    size, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    if size == 1:
        return whole
    chunks = whole.chunk(2 * size, 1)
    return torch.cat([chunks[rank], chunks[-1 - rank]], 1)


def _mean_loss(loss_mask: Tensor, whole_count: int, losses: Tensor) -> tuple[Tensor, dict[str, object]]:
    """Each microbatch counts the same. The divisor is not this rank's own: answers fall unevenly on CP ranks."""
    share = (losses.float() * loss_mask).sum() / max(whole_count, 1)
    weight = torch.full_like(share, 1 / parallel_state.get_context_parallel_world_size())
    return share, {"lm loss": by_release.reported_mean(share, weight)}


def _summed_loss(loss_mask: Tensor, whole_count: int, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, object]]:
    total, count = (losses.float() * loss_mask).sum(), loss_mask.sum()
    return total, by_release.token_count(count, whole_count), {"lm loss": by_release.reported_mean(total, count)}
