"""Saves and loads a job as Megatron's training loop does, in the format that its flags ask for."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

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


def _own_file(folder: Path, name: str) -> Path:
    return folder / f"{name}-{dist.get_rank()}.pt"


def _sharded_state(job: Job, spec: Spec, *, loading: bool) -> dict[str, Any]:
    form = "fully_reshardable" if spec.fully_reshardable else "dp_reshardable"
    return versions.sharded_state(job.models, job.optimizer, form, loading=loading)
