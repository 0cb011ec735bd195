"""Saves and loads as Megatron's training loop does. A `rig` has `models`, `optimizer` and `finish_gather()`."""

from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from conformance.training import versions

# torch.save files. With the distributed optimizer, its state is gathered on each first data-parallel rank.
FILES = "files"
SHARDED = ("dp_reshardable", "fully_reshardable", "dp_zero_gather_scatter")


def is_distributed(rig):
    return rig.optimizer.config.use_distributed_optimizer


def own_file(folder, name):
    """One for each model-parallel and expert-parallel rank."""
    place = parallel_state.get_model_parallel_group().rank(), parallel_state.get_expert_model_parallel_rank()
    return Path(folder, "{}_{}_{}.pt".format(name, *place))


def sharded(rig, form, loading):
    return versions.sharded_state(rig.models, rig.optimizer, form, loading=loading)


def save(rig, folder, form=FILES):
    rig.finish_gather()
    Path(folder).mkdir(exist_ok=True)
    if form != FILES:
        with versions.saving_in_process():
            dist_checkpointing.save(sharded(rig, form, loading=False), str(folder))
    else:
        saved = {f"model{index}": model.state_dict() for index, model in enumerate(rig.models)}
        saved["optimizer"] = rig.optimizer.state_dict()
        if parallel_state.get_expert_data_parallel_rank() == 0:
            torch.save(saved, own_file(folder, "model"))
        if is_distributed(rig):
            rig.optimizer.save_parameter_state(own_file(folder, "gathered"))
    dist.barrier()


def read(rig, folder, form=FILES):
    rig.finish_gather()
    if form != FILES:
        return dist_checkpointing.load(sharded(rig, form, loading=True), str(folder))
    return torch.load(own_file(folder, "model"), map_location="cpu", weights_only=True)


def load(rig, folder, form=FILES, *, model_first=True):
    saved = read(rig, folder, form)

    def load_model():
        for index, model in enumerate(rig.models):
            model.load_state_dict(saved[f"model{index}"])

    def load_optimizer():
        rig.optimizer.load_state_dict(saved["optimizer"])
        if form == FILES and is_distributed(rig):
            rig.optimizer.load_parameter_state(own_file(folder, "gathered"))

    for part in (load_model, load_optimizer) if model_first else (load_optimizer, load_model):
        part()
