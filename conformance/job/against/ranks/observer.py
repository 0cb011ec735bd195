"""Runs the user's pretrain_gpt.py on one rank, and writes down each step. It adds no collective.

Of `megatron.training.training` it wraps `setup_model_and_optimizer`, `evaluate` and `save_checkpoint`.
"""

import functools
import math
import os
import runpy
import zlib
from collections.abc import Callable, Mapping
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance import locate
from conformance.job.against import records
from conformance.job.against.launches import EVALUATION, RELOAD, SAVE, SKIP, TRAINING, Task
from conformance.job.against.processes import HANG_SECONDS, mark
from conformance.job.against.ranks import data
from conformance.job.against.ranks.passes import Passes
from conformance.job.against.ranks.places import Places
from conformance.run.devices import Device

# Enough to change some of a router's choices, but not to make them all.
_BIAS_SCALE = 0.02


class _Done(BaseException):
    """The last step is written. What the program does after it is not judged."""


def run(task: Task, path: Path, device: Device, card: int) -> None:
    torch.set_num_threads(1)
    if device.kind != "cpu":
        getattr(torch, device.kind).set_device(card)
    store, timeout = f"file://{task.folder / 'store'}", timedelta(seconds=2 * HANG_SECONDS)
    rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
    dist.init_process_group(device.collective_backend, init_method=store, rank=rank, world_size=size, timeout=timeout)
    data.supply(task)
    observer, training = _Observer(task, device), import_module("megatron.training.training")
    _wrap(training, "setup_model_and_optimizer", observer.set_up)
    _wrap(training, "evaluate", observer.evaluate)
    _wrap(training, "save_checkpoint", observer.save)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except _Done:
        observer.wait_for_others()
    else:
        raise RuntimeError(f"{path.name} ended before step {task.launch.last_step} was seen")


def _wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    inner = getattr(owner, name)
    setattr(owner, name, functools.wraps(inner)(functools.partial(wrapper, inner)))


class _Observer:
    def __init__(self, task: Task, device: Device) -> None:
        self._task, self._launch, self._device, self._rank = task, task.launch, device, dist.get_rank()
        self._step = task.launch.first_step
        self._fresh: dict[Tensor, Tensor] = {}
        # The masters and moments around the inner optimizers' steps, by the record's name for them.
        self._states: dict[str, dict[Tensor, Tensor | None]] = {}

    def set_up(self, set_up: Callable[..., Any], provider: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        result = set_up(functools.wraps(provider)(functools.partial(self._build, provider)), *args, **kwargs)
        self._chunks, self._optimizer, _ = result
        inner = getattr(self._optimizer, "chained_optimizers", [self._optimizer])
        inner = [each for each in inner if not each.is_stub_optimizer]
        self._places, self._passes = Places(self._chunks, inner), Passes(self._chunks, self._task.job)
        for optimizer in inner:
            _wrap(optimizer.optimizer, "step", functools.partial(self._inner_step, optimizer))
        _wrap(self._optimizer, "step", self._optimizer_step)
        fresh = {param: self._fresh.get(param, param) for param in self._places.parameters}
        tensors = {"fresh": self._places.flat(fresh), "weights": self._places.weights(), "tokens": self._own_tokens()}
        self._write(records.SETUP, {**self._places.tensors, **tensors}, self._places.facts)
        self._biases = self._passes.biases()
        self._mark(TRAINING)
        return result

    def evaluate(self, evaluate: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._mark(EVALUATION, self._step - 1)
        result = evaluate(*args, **kwargs)
        self._write(EVALUATION, self._pass())
        self._mark(TRAINING)
        return result

    def save(self, save: Callable[..., object], *args: object, **kwargs: object) -> None:
        if self._step - 1 == self._launch.step_of(SAVE):
            self._mark(SAVE, self._step - 1)
            save(*args, **kwargs)
            self._write(SAVE, {})
            if self._step > self._launch.last_step:
                raise _Done
            self._mark(TRAINING)

    def wait_for_others(self) -> None:
        """A rank that left would break the collectives that its peers still have under way."""
        store = dist.distributed_c10d._get_default_store()
        store.set(f"done {self._rank}", "")
        store.wait([f"done {rank}" for rank in range(dist.get_world_size())], timedelta(seconds=2 * HANG_SECONDS))

    def _build(self, provider: Callable[..., Any], *args: object, **kwargs: object) -> object:
        """Zero biases and unit scales would hide faults. A launch that loads starts from other values than it gets."""
        model = provider(*args, **kwargs)
        self._fresh |= {param: param.detach().clone() for param in model.parameters()}
        seed = self._task.seed + bool(self._launch.source)
        Places([model]).fill(functools.partial(self._random, seed))
        for named in locate.modules(model):
            if (bias := getattr(named.module, "expert_bias", None)) is not None:
                bias.copy_((_BIAS_SCALE * _normal(seed, named.name, bias.shape)).bfloat16())
        return model

    def _random(self, seed: int, key: str, shape: tuple[int, ...]) -> Tensor:
        job = self._task.job
        is_scale = "norm" in key and key.endswith("weight") and not job.config.get("layernorm_zero_centered_gamma")
        return (_normal(seed, key, shape) / (2 * math.sqrt(job.hidden)) + is_scale).bfloat16()

    def _optimizer_step(self, step: Callable[[], Any]) -> object:
        scale, is_skipped = self._launch.loss_scale(self._task.job), self._step == self._launch.step_of(SKIP)
        gradients = {param: param.main_grad for param in self._places.parameters if param.requires_grad}
        tensors = {**self._pass(), "gradients": self._places.flat(gradients)[self._places.own] / scale}
        self._write(f"step {self._step}", tensors)
        if is_skipped:
            self._mark(SKIP)
            self._places.overflow()
        self._states.clear()
        taken, norm, *_ = result = step()
        states = {
            name: flat for name, parts in self._states.items() if (flat := self._places.own_flat(parts)) is not None
        }
        facts = {"taken": bool(taken), "norm": None if norm is None else float(norm)}
        self._write(f"update {self._step}", {**states, "weights": self._updated_weights()}, facts)
        if self._step == self._launch.last_step != self._launch.step_of(SAVE):
            raise _Done
        if self._step == self._launch.step_of(RELOAD):
            self._reload()
        self._step += 1
        self._mark(TRAINING)
        return result

    def _inner_step(self, optimizer: Any, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Only here are masters plain fp32 whatever the features. Some keep the state elsewhere even now."""
        self._note_states("before", optimizer)
        result = step(*args, **kwargs)
        self._note_states("after", optimizer)
        return result

    def _note_states(self, when: str, optimizer: Any) -> None:
        for name, parts in self._places.states(optimizer).items():
            self._states.setdefault(f"{when} {name}", {}).update(parts)

    def _updated_weights(self) -> Tensor:
        """Under gather overlap, only a rank's own shard is current before the next forward pass."""
        weights = self._places.weights()
        return weights[self._places.own] if self._chunks[0].ddp_config.overlap_param_gather else weights

    def _reload(self) -> None:
        """As a rollback or a trainer of RL does. Zeros show what is left of the old masters most clearly."""
        self._mark(RELOAD)
        # A real one comes long after the step, whose copies on other streams have ended by then.
        if self._device.kind != "cpu":
            getattr(torch, self._device.kind).synchronize()

        def values(key: str, shape: tuple[int, ...]) -> Tensor:
            return self._random(self._task.seed + 2, key, shape) * (_normal(0, key, shape) < 2)

        self._places.fill(values)
        self._write(RELOAD, {"weights": self._places.weights()})
        self._optimizer.reload_model_params()

    def _pass(self) -> dict[str, Tensor]:
        seen = self._passes.take(self._launch.loss_scale(self._task.job))
        before, self._biases = self._biases, self._passes.biases()
        return {"weights": self._places.weights(), **records.pass_tensors(seen, before, self._biases)}

    def _own_tokens(self) -> Tensor:
        """The places in a sequence that the program gives to this context-parallel rank. Documents have none fixed."""
        places = torch.arange(self._task.job.sequence)
        if self._task.job.cp == 1 or self._task.job.packed:
            return places if self._task.job.cp == 1 else places[:0]
        split = import_module("megatron.training.utils").get_batch_on_this_cp_rank
        names = ("tokens", "labels", "loss_mask", "position_ids")
        batch = {name: places[None].to(self._places.parameters[0].device) for name in names}
        own: Tensor = split({**batch, "attention_mask": None})["tokens"]
        return own[0].cpu()

    def _write(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, object] | None = None) -> None:
        records.write(self._task.folder, name, self._rank, tensors, facts or {})

    def _mark(self, event: str, step: int | None = None) -> None:
        mark(self._task.folder, self._rank, event, self._step if step is None else step)


def _normal(seed: int, key: str, shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {key}".encode())))
