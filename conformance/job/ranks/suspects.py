"""After a comparison has failed, the tensors that differ from stock's. They explain; they do not judge."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from conformance import locate, tolerances
from conformance.compare import bits, rms, usual_training_error
from conformance.locate import Named, Phase, Point, Suspect, Tap
from conformance.training import Job
from conformance.training.parameter_map import Part

# How far a tensor is from what it is compared with: above 1, it differs.
Distance = Callable[..., float]


class Trace:
    """What passes between a job's modules in one batch."""

    def __init__(self, job: Job) -> None:
        self.job = job
        # One for each microbatch.
        self.tensors: defaultdict[Point, list[Tensor]] = defaultdict(list)
        self.sequences: list[tuple[int, Sequence[Point]]] = []
        self.losses = torch.empty(0)

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            locate.Taps(self.job.models, self._note, (locate.OUTPUT, locate.INPUT_GRADIENT), self._is_alike) as taps,
            mock.patch.object(self.job, "forward_backward", partial(self._run, self.job.forward_backward)),
        ):
            try:
                yield
            finally:
                self.sequences = taps.sequences()

    def _is_alike(self, named: Named) -> bool:
        """Under these options the experts see other tokens, or other slices of them, than stock's."""
        spread = self.job.run.options.keys() & {"moe_tp_extend_ep", "moe_bmm_mc2"}
        return not spread or "experts" not in named.name.split(".")

    def _run(self, forward_backward: Callable[[int], Tensor], batch: int) -> Tensor:
        self.losses = forward_backward(batch)
        return self.losses

    def _note(self, tap: Tap, tensor: Tensor) -> None:
        # It stays on the device: a copy to the host would wait for its streams, and so hide a race.
        if tap.point.tensor in (locate.OUTPUT, locate.INPUT_GRADIENT):
            self.tensors[tap.point].append(tensor.detach().clone())


def unequal(actual: Tensor, expected: Tensor) -> float:
    """Grows with the share of elements that differ."""
    if actual.shape != expected.shape:
        return math.inf
    differs = bits(actual.float()) != bits(expected.float())
    return 1 + differs.double().mean().item() if differs.any() else 0.0


def inaccurate(dtype: torch.dtype) -> Distance:
    """The rule for gradients where arithmetic differs. A short part gets no room for chance: its whole may be long."""

    def distance(actual: Tensor, stock: Tensor, exact: Tensor) -> float:
        if not actual.shape == stock.shape == exact.shape or not exact.numel():
            return 0.0
        actual, stock, exact = (tensor.cpu().float() for tensor in (actual, stock, exact))
        allowed = tolerances.TRAINING_ERROR_MULTIPLE * usual_training_error(stock, exact, dtype)
        return _share(rms(actual - exact), allowed)

    return distance


def misupdated(largest_update: float) -> Distance:
    """The rule for masters where the optimizer's arithmetic differs."""

    def distance(actual: Tensor, expected: Tensor, before: Tensor) -> float:
        worst = ((actual.cpu() - expected).abs() / (before.abs() + largest_update)).max().item()
        return _share(worst, tolerances.TRAINING_UPDATE_ROUNDINGS * tolerances.WORKING_ROUNDOFF)

    return distance


def in_traces(ours: Trace, others: Sequence[Trace], distance: Distance) -> Iterator[Suspect]:
    names = locate.StockNames(ours.job.models)
    for point, tensors in ours.tensors.items():
        if stocks := names.of(point):
            theirs = [other.tensors.get(stocks, []) for other in others]
            if all(len(each) == len(tensors) for each in theirs):
                yield Suspect(point, dist.get_rank(), max(map(distance, tensors, *theirs)))


def in_parameters(
    job: Job, what: str, phase: Phase, parts: Mapping[Any, Part], wholes: Sequence[Tensor], distance: Distance
) -> Iterator[Suspect]:
    """Compares this rank's `parts` with its share of whole-model vectors."""
    shares = [
        {param: Part(torch.empty(part.values.shape), part.start) for param, part in parts.items()} for _ in wholes
    ]
    for share, whole in zip(shares, wholes, strict=True):
        job.parameter_map.fill(share, whole)
    for owner, name, param in locate.parameters(job.models):
        if param in parts and parts[param].values.numel():
            worst = distance(parts[param].values.detach(), *(share[param].values for share in shares))
            yield Suspect(Point(phase, owner.name, f"{what}{name}"), dist.get_rank(), worst)


def _share(error: float, bound: float) -> float:
    return 0.0 if error == 0 else error / bound if bound > 0 and not math.isnan(error) else math.inf
