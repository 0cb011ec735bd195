"""The router of a mixture of experts: whom a token is sent to, with what weights, and what evens out the load.

The last axis is the experts. The losses take one sequence, or a whole microbatch, as [tokens, experts]. They are those
of DeepSeek-V2, before their coefficients: each is 1 under an even load.
"""

import torch
from torch import Tensor


def scores_of(logits: Tensor, function: str) -> Tensor:
    if function not in ("softmax", "sigmoid"):
        raise ValueError(f"function must be softmax or sigmoid, not {function!r}")
    return logits.softmax(-1) if function == "softmax" else logits.sigmoid()


def choose(ranks: Tensor, topk: int, *, groups: int = 1, kept_groups: int = 1, per_group: int = 1) -> Tensor:
    """True at the `topk` best experts of the best groups. A group counts with the sum of its `per_group` best.

    `ranks` are the scores, plus any expert bias. Of equal ones the first wins.
    """
    by_group = ranks.unflatten(-1, (groups, -1))
    group_ranks = by_group.sort(descending=True).values[..., :per_group].sum(-1)
    is_open = _among_best(group_ranks, kept_groups).repeat_interleave(by_group.shape[-1], -1)
    return _among_best(ranks.masked_fill(~is_open, -torch.inf), topk)


def deal(tokens: int, experts: int, topk: int) -> Tensor:
    """In place of a choice: the experts take turns, whatever the scores."""
    turns = torch.arange(tokens * topk).view(tokens, topk) % experts
    return torch.zeros(tokens, experts, dtype=torch.bool).scatter(1, turns, True)


def weigh(scores: Tensor, chosen: Tensor, *, normalize: bool, scale: float = 1.0) -> Tensor:
    """The weights of the chosen experts, and zeros. The expert bias has no part in them."""
    weights = scores * chosen
    return scale * (normalized(weights) if normalize else weights)


def normalized(scores: Tensor) -> Tensor:
    return scores / scores.sum(-1, keepdim=True)


def expert_loss(scores: Tensor, chosen: Tensor) -> Tensor:
    """Also the loss of the Switch Transformer. Each token's `scores` sum to 1."""
    return (_load(chosen, scores.dtype) * scores.mean(0)).sum()


def device_loss(scores: Tensor, chosen: Tensor, groups: int) -> Tensor:
    load = _load(chosen, scores.dtype).view(groups, -1).mean(1)
    return (load * scores.mean(0).view(groups, -1).sum(1)).sum()


def communication_loss(scores: Tensor, chosen: Tensor, groups: int, kept_groups: int) -> Tensor:
    """A token counts once for a group, however many of its experts it goes to."""
    is_sent: Tensor = chosen.unflatten(1, (groups, -1)).any(2)
    load = is_sent.to(scores.dtype).mean(0) * groups / kept_groups
    return (load * scores.mean(0).view(groups, -1).sum(1)).sum()


def z_loss(logits: Tensor) -> Tensor:
    """Of ST-MoE. It keeps the logits small."""
    return logits.logsumexp(-1).square().mean()


def updated_bias(bias: Tensor, counts: Tensor, rate: float) -> Tensor:
    """After a step in which each expert was sent `counts` tokens, an integer: the busy sink, and the idle rise."""
    return bias + rate * (counts.sum() - counts * len(counts)).sign().to(bias.dtype)


def _among_best(ranks: Tensor, count: int) -> Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1) < count


def _load(chosen: Tensor, dtype: torch.dtype) -> Tensor:
    """Each expert's tokens, over the mean of all."""
    counts = chosen.sum(0).to(dtype)
    return counts / counts.mean()
