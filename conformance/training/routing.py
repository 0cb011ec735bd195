"""Replays one model's routing in another. A token near a tie may choose differently, and would swamp all else."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from conformance.training.groups import from_every_rank
from conformance.training.job import Job
from mindspeed_npu.megatron.protocols import Function


class _Seat(NamedTuple):
    """Which tokens a rank's routers see."""

    cp: int
    # The pipeline stage and the data: ranks that agree in these route parts of the same sequences.
    team: tuple[int, int]
    places: Tensor


class Routing:
    """What a job's routers saw and chose in one batch. Given a `leader`, they make its choices instead.

    Every top-k of a router counts: the experts, the load-balancing loss and the tokens kept at capacity.
    """

    def __init__(self, leader: "Routing | None" = None) -> None:
        self._leader = leader
        self._seat: _Seat | None = None
        self._choices: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._logits: defaultdict[int, list[Tensor]] = defaultdict(list)
        # Tokens that would have gone to other experts than the leader's.
        self.flips = 0

    def logits(self) -> dict[int, Tensor]:
        """By layer number."""
        return {layer: torch.cat(seen) for layer, seen in self._logits.items()}

    def in_layout_of(self, job: Job) -> "Routing":
        """The same record, for the tokens that this rank routes in `job`. Collective where the layouts differ."""
        if self._seat is None or self._seat.cp == job.run.layout.cp:
            return self
        if job.config.moe_expert_capacity_factor is not None:
            raise ValueError("each rank drops tokens at its own capacity, so routing cannot be replayed at another CP")
        moved, seat = Routing(), _seat_in(job)
        everyones = from_every_rank((self._seat, _on_host(self._choices), self._logits))
        seats, choices, logits = zip(*(each for each in everyones if each[0].team == seat.team), strict=True)
        order = torch.empty(job.run.model.sequence, dtype=torch.long)
        held = torch.cat([each.places for each in seats])
        order[held] = torch.arange(len(held))
        for records, target, device in ((choices, moved._choices, job.device), (logits, moved._logits, "cpu")):
            for layer in records[0]:
                for parts in zip(*(record[layer] for record in records), strict=True):
                    by_place = torch.cat(parts).reshape(len(held), -1)
                    target[layer].append(by_place[order[seat.places]].view(-1, *parts[0].shape[1:]).to(device))
        moved._seat = seat
        return moved

    @contextmanager
    def following(self, job: Job) -> Iterator[None]:
        self._seat = _seat_in(job)
        self._leader = self._leader and self._leader.in_layout_of(job)
        with ExitStack() as stack:
            for router in (m for model in job.models for m in model.modules() if isinstance(m, TopKRouter)):
                route = partial(self._route, router.layer_number, router.routing)
                stack.enter_context(mock.patch.object(router, "routing", route))
            yield

    def _route(self, layer: int, routing: Function, logits: Tensor, *args: object, **kwargs: object) -> object:
        self._logits[layer].append(logits.detach().cpu().float())
        with mock.patch.object(torch, "topk", partial(self._topk, layer, len(self._choices[layer]), torch.topk)):
            return routing(logits, *args, **kwargs)

    def _topk(
        self, layer: int, first: int, topk: Function, scores: Tensor, k: int, dim: int = -1, **kwargs: object
    ) -> object:
        values, chosen = topk(scores, k, dim, **kwargs)
        turn = len(self._choices[layer])
        if self._leader:
            own, chosen = chosen.cpu(), self._leader._choices[layer][turn]
            values = scores.gather(dim, chosen)
            if turn == first:
                self.flips += int((own.sort(dim).values != chosen.cpu().sort(dim).values).any(dim).sum())
        self._choices[layer].append(chosen)
        return values, chosen


def _seat_in(job: Job) -> _Seat:
    job.activate()
    places = job.share(torch.arange(job.run.model.sequence), 0)
    if job.config.sequence_parallel:
        places = places.chunk(job.run.layout.tp)[parallel_state.get_tensor_model_parallel_rank()]
    return _Seat(job.run.layout.cp, (parallel_state.get_pipeline_model_parallel_rank(), job.data_rank), places)


def _on_host(choices: dict[int, list[Tensor]]) -> dict[int, list[Tensor]]:
    return {layer: [chosen.cpu() for chosen in turns] for layer, turns in choices.items()}
