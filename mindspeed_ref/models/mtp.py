"""The loss of multi-token prediction. Shapes: S tokens, B rows; states are [S, B, hidden], and all else [B, S]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Map = Callable[[Tensor], Tensor]


class Depth(NamedTuple):
    embedding_norm: Map
    hidden_norm: Map
    # From both, side by side, to one width.
    projection: Map
    layer: Map
    final_norm: Map


def ahead(values: Tensor, places: int) -> Tensor:
    """Each place gets the value so many places later, and the last ones 0."""
    return F.pad(values[:, places:], (0, places))


def mtp_loss(
    hidden: Tensor,
    final_norm: Map,
    depths: Sequence[Depth],
    embed: Map,
    head: Map,
    tokens: Tensor,
    labels: Tensor,
    loss_mask: Tensor,
    *,
    scale: float,
    passes_normed: bool = True,
) -> Tensor:
    """`scale` times the mean over depths k of the mean loss in predicting the label k places ahead.

    `hidden` is the decoder's output before its `final_norm`. Megatron passes each depth the states after the last
    norm, and MindSpeed-LLM those before it.
    """
    normed, losses = final_norm(hidden), []
    for k, depth in enumerate(depths, 1):
        both = [depth.embedding_norm(embed(ahead(tokens, k).T)), depth.hidden_norm(normed if passes_normed else hidden)]
        hidden = depth.layer(depth.projection(torch.cat(both, dim=-1)))
        normed = depth.final_norm(hidden)
        by_token = F.cross_entropy(head(normed).permute(1, 2, 0), ahead(labels, k), reduction="none")
        losses.append((by_token * ahead(loss_mask, k)).sum() / ahead(loss_mask, k).sum())
    return scale * torch.stack(losses).mean()
