"""After a comparison has failed, finds the first tensor that differs on any rank. It explains; it does not judge."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from conformance import tolerances
from conformance.compare import bits, rms, usual_training_error
from conformance.job.ranks.traces import INPUT_GRADIENT, OUTPUT, Trace
from conformance.training import Job
from conformance.training.groups import host_group
from conformance.training.job import global_name
from conformance.training.parameter_map import Part

# How far a tensor is from what it is compared with: above 1, it differs.
Distance = Callable[..., float]


class Suspect(NamedTuple):
    # Less is earlier in the step.
    order: tuple[float, ...]
    rank: int
    module: str
    tensor: str


def first_of_all_ranks(suspects: Sequence[Suspect]) -> Suspect | None:
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, min(suspects, default=None), group=host_group())
    return min(filter(None, everyones), default=None)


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
    """Outputs come in the order of the layers, and then gradients in reverse."""
    seen: dict[tuple[float, str], int] = {}
    for point, tensors in ours.tensors.items():
        depth = _depth(point.module)
        turn = seen[depth, point.tensor] = seen.get((depth, point.tensor), 0) + 1
        theirs = [other.tensors.get(point, []) for other in others]
        if all(len(each) == len(tensors) for each in theirs) and (worst := max(map(distance, tensors, *theirs))) > 1:
            order = (1, depth) if point.tensor == OUTPUT else (2, -depth)
            module = ours.fused.get(point.module, point.module) if point.tensor == INPUT_GRADIENT else point.module
            yield Suspect((*order, turn, -worst), dist.get_rank(), module, point.tensor)


def in_parameters(
    job: Job, what: str, stage: int, parts: Mapping[Any, Part], wholes: Sequence[Tensor], distance: Distance
) -> Iterator[Suspect]:
    """Compares this rank's `parts` with its share of whole-model vectors. Later layers come first, as in backward."""
    shares = [
        {param: Part(torch.empty(part.values.shape), part.start) for param, part in parts.items()} for _ in wholes
    ]
    for share, whole in zip(shares, wholes, strict=True):
        job.parameter_map.fill(share, whole)
    for model in job.models:
        for local_name, param in model.named_parameters():
            if param in parts and parts[param].values.numel():
                worst = distance(parts[param].values.detach(), *(share[param].values for share in shares))
                if worst > 1:
                    module, _, name = global_name(model, local_name).rpartition(".")
                    yield Suspect((stage, -_depth(module), -worst), dist.get_rank(), module, f"{what}{name}")


def _depth(module: str) -> float:
    layer = re.match(r"decoder\.layers\.(\d+)", module)
    return int(layer[1]) if layer else -1 if module.startswith("embedding") else math.inf


def _share(error: float, bound: float) -> float:
    return 0.0 if error == 0 else error / bound if bound > 0 and not math.isnan(error) else math.inf
