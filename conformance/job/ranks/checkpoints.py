"""Saves and loads a job as Megatron's training loop does, in the format that its flags ask for."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from conformance.job.spec import Spec
from conformance.training import Job, versions
from conformance.training.groups import host_group


def format_of(spec: Spec) -> str:
    return spec.checkpoint_format if versions.SAVES_SHARDED else "torch"


def save(job: Job, spec: Spec, folder: Path) -> None:
    job.activate()
    job.finish_gather()
    if format_of(spec) == "torch_dist":
        with versions.saving_in_process():
            dist_checkpointing.save(_sharded_state(job, spec, loading=False), str(folder))
    else:
        models = {f"model{index}": model.state_dict() for index, model in enumerate(job.models)}
        torch.save({**models, "optimizer": job.optimizer.state_dict()}, _own_file(folder, "model"))
        if spec.distributed:
            job.optimizer.save_parameter_state(str(_own_file(folder, "optimizer")))
    dist.barrier(host_group())


def load(job: Job, spec: Spec, folder: Path) -> None:
    job.activate()
    if format_of(spec) == "torch_dist":
        state = dist_checkpointing.load(_sharded_state(job, spec, loading=True), str(folder))
    else:
        state = torch.load(_own_file(folder, "model"), map_location="cpu", weights_only=True)
    for index, model in enumerate(job.models):
        model.load_state_dict(state[f"model{index}"])
    job.optimizer.load_state_dict(state["optimizer"])
    if format_of(spec) == "torch" and spec.distributed:
        job.optimizer.load_parameter_state(str(_own_file(folder, "optimizer")))


def start_from_weights(job: Job, source: Job, spec: Spec, folder: Path) -> None:
    """As under --finetune or --no-load-optim: the weights are loaded, and the optimizer takes its masters from them."""
    source.activate()
    if format_of(spec) == "torch_dist":
        with versions.saving_in_process():
            dist_checkpointing.save(_sharded_weights(source), str(folder))
        job.activate()
        saved = dist_checkpointing.load(_sharded_weights(job), str(folder))
        states = [saved[f"model{index}"] for index in range(len(job.models))]
    else:
        states = [model.state_dict() for model in source.models]
    job.activate()
    for model, state in zip(job.models, states, strict=True):
        model.load_state_dict(state)
    job.optimizer.reload_model_params()


def _sharded_weights(job: Job) -> dict[str, Any]:
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    return {f"model{index}": model.sharded_state_dict(metadata=metadata) for index, model in enumerate(job.models)}


def _own_file(folder: Path, name: str) -> Path:
    return folder / f"{name}-{dist.get_rank()}.pt"


def _sharded_state(job: Job, spec: Spec, *, loading: bool) -> dict[str, Any]:
    form = "fully_reshardable" if spec.fully_reshardable else "dp_reshardable"
    return versions.sharded_state(job.models, job.optimizer, form, loading=loading)
