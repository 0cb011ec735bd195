"""Replays one model's routing in another. A token near a tie may choose differently, and would swamp all else."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from conformance.training.job import Job


class Routing:
    """What a job's routers saw and chose in one batch. Given a `leader`, they make its choices instead.

    Every top-k of a router counts: the experts, the load-balancing loss and the tokens kept at capacity.
    """

    def __init__(self, leader: "Routing | None" = None) -> None:
        self._leader = leader
        self._choices: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._logits: defaultdict[int, list[Tensor]] = defaultdict(list)
        # Tokens that would have gone to other experts than the leader's.
        self.flips = 0

    def logits(self) -> dict[int, Tensor]:
        """By layer number."""
        return {layer: torch.cat(seen) for layer, seen in self._logits.items()}

    @contextmanager
    def following(self, job: Job) -> Iterator[None]:
        with ExitStack() as stack:
            for router in (m for model in job.models for m in model.modules() if isinstance(m, TopKRouter)):
                route = partial(self._route, router.layer_number, router.routing)
                stack.enter_context(mock.patch.object(router, "routing", route))
            yield

    def _route(self, layer: int, routing: Callable[..., Any], logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._logits[layer].append(logits.detach().cpu().float())
        with mock.patch.object(torch, "topk", partial(self._topk, layer, len(self._choices[layer]), torch.topk)):
            return routing(logits, *args, **kwargs)

    def _topk(self, layer: int, first: int, topk: Any, scores: Tensor, k: int, dim: int = -1, **kwargs: Any) -> Any:
        values, chosen = topk(scores, k, dim, **kwargs)
        turn = len(self._choices[layer])
        if self._leader:
            own, chosen = chosen.cpu(), self._leader._choices[layer][turn]
            values = scores.gather(dim, chosen)
            if turn == first:
                self.flips += int((own.sort(dim).values != chosen.cpu().sort(dim).values).any(dim).sum())
        self._choices[layer].append(chosen)
        return values, chosen
