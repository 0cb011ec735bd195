"""A plain training loop under `conformance.record`, which a case edits."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

import conformance
from tools.score_compare.models import Batch, Recipe, build, draw, targets

LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.1


@dataclass
class Run:
    recipe: Recipe
    model: PreTrainedModel
    optimizer: torch.optim.Optimizer
    data: torch.Generator
    autocast: bool
    microbatches: int
    # The weight of a microbatch's loss, given its share of the step's targets.
    weigh: Callable[[float], float] = float


Edit = Callable[[Run], object]
# The experts that each token was sent to, by step and router.
Routing = dict[tuple[int, str], Tensor]


def groups(parameters: Iterable[nn.Parameter]) -> list[dict[str, object]]:
    """Matrices decay; gains and biases do not."""
    every = list(parameters)
    return [
        {"params": [p for p in every if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in every if p.ndim == 1], "weight_decay": 0.0},
    ]


def train(recipe: Recipe, seed: int, steps: int, edits: Iterable[tuple[int, Edit]], folder: Path) -> Routing:
    """Applies each edit at the start of its step. Those of step 1 come before the recording."""
    model = build(recipe, seed)
    optimizer = torch.optim.AdamW(groups(model.parameters()), lr=LEARNING_RATE, foreach=True)
    run = Run(recipe, model, optimizer, torch.Generator().manual_seed(seed), recipe.autocast, recipe.microbatches)
    due: dict[int, list[Edit]] = defaultdict(list)
    for step, edit in edits:
        due[step].append(edit)
    for edit in due.pop(1, []):
        edit(run)
    routing: Routing = {}
    chosen = _watch_routers(model)
    with conformance.record(model, folder):
        for step in range(1, steps + 1):
            for edit in due[step]:
                edit(run)
            _step(run, draw(recipe, run.data))
            # Recomputation routes the same tokens again.
            tokens = recipe.rows * recipe.length
            routing |= {(step, name): torch.cat(calls)[:tokens].sort().values for name, calls in chosen.items()}
            chosen.clear()
    return routing


def flips(a: Routing, b: Routing) -> int:
    """How often a token went to other experts."""
    return sum(int((a[key] != b[key]).any(dim=-1).sum()) for key in a)


def _step(run: Run, batch: Batch) -> None:
    for index in range(run.microbatches):
        part = {name: tensor.chunk(run.microbatches)[index] for name, tensor in batch.items()}
        if "pixel_values" in part:
            part["pixel_values"] = part["pixel_values"].to(run.model.dtype)
        with torch.autocast("cpu", enabled=run.autocast):
            loss = run.model(**part).loss
        (loss * run.weigh(targets(run.recipe, part) / targets(run.recipe, batch))).backward()
    run.optimizer.step()
    run.model.zero_grad()


def _watch_routers(model: nn.Module) -> dict[str, list[Tensor]]:
    chosen: dict[str, list[Tensor]] = defaultdict(list)

    def keep(name: str, _module: nn.Module, _inputs: object, outputs: tuple[Tensor, ...]) -> None:
        chosen[name].append(outputs[-1])

    for name, module in model.named_modules():
        if type(module).__name__.endswith("TopKRouter"):
            module.register_forward_hook(partial(keep, name))
    return chosen
