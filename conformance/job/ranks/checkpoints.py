"""Saves and loads a job as Megatron's training loop does, in the format that its flags ask for."""

import queue
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import filesystem_async

from conformance.job.spec import Spec
from conformance.training import Job
from conformance.training.groups import host_group


def save(job: Job, spec: Spec, folder: Path) -> None:
    job.activate()
    job.finish_gather()
    if spec.checkpoint_format == "torch_dist":
        # Megatron would start a process for each rank, which imports torch, only to hold a queue for background saves.
        with mock.patch.object(filesystem_async, "_get_write_results_queue", queue.Queue, create=True):
            dist_checkpointing.save(_sharded_state(job, spec, loading=False), str(folder))
    else:
        models = {f"model{index}": model.state_dict() for index, model in enumerate(job.models)}
        torch.save({**models, "optimizer": job.optimizer.state_dict()}, _own_file(folder, "model"))
        if spec.distributed:
            job.optimizer.save_parameter_state(str(_own_file(folder, "optimizer")))
    dist.barrier(host_group())


def load(job: Job, spec: Spec, folder: Path) -> None:
    job.activate()
    if spec.checkpoint_format == "torch_dist":
        state = dist_checkpointing.load(_sharded_state(job, spec, loading=True), str(folder))
    else:
        state = torch.load(_own_file(folder, "model"), map_location="cpu", weights_only=True)
    for index, model in enumerate(job.models):
        model.load_state_dict(state[f"model{index}"])
    job.optimizer.load_state_dict(state["optimizer"])
    if spec.checkpoint_format == "torch" and spec.distributed:
        job.optimizer.load_parameter_state(str(_own_file(folder, "optimizer")))


def _own_file(folder: Path, name: str) -> Path:
    return folder / f"{name}-{dist.get_rank()}.pt"


def _sharded_state(job: Job, spec: Spec, *, loading: bool) -> dict[str, Any]:
    metadata = {
        "distrib_optim_sharding_type": "fully_reshardable" if spec.fully_reshardable else "dp_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "chained_optim_avoid_prefix": True,
    }
    models = {f"model{index}": model.sharded_state_dict(metadata=metadata) for index, model in enumerate(job.models)}
    return {**models, "optimizer": job.optimizer.sharded_state_dict(models, is_loading=loading, metadata=metadata)}
