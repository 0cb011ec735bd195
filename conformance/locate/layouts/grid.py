"""This rank's place along each kind of parallelism, read from what the script has set up. Nothing is collective."""

import gc
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist
from torch.nn import Module

from conformance.locate.layouts import dtensors
from conformance.locate.layouts.placement import Cut
from conformance.locate.names import is_a

_DATA_PARALLEL = ("DistributedDataParallel", "FullyShardedDataParallel", "_BaseDataParallel", "FSDPModule")


class Axis(NamedTuple):
    rank: int = 0
    size: int = 1

    def cut(self, axis: int, stripes: int = 1, mirrored: bool = False) -> Cut:
        return Cut(axis, self.rank, self.size, stripes, mirrored)


class Grid(NamedTuple):
    dp: Axis = Axis()
    tp: Axis = Axis()
    cp: Axis = Axis()
    pp: Axis = Axis()
    ep: Axis = Axis()
    expert_tp: Axis = Axis()
    # What the reduction of gradients multiplies their sum by. None if the script reduces them itself.
    gradient_scale: float | None = 1.0

    def experts_cut(self, slices: int) -> Axis:
        """Options that keep experts whole, or slice them as dense layers, do not tell Megatron's groups."""
        return next((axis for axis in (self.expert_tp, self.tp) if axis.size == slices), Axis())


def place_in_world() -> Axis:
    return Axis(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Axis()


def is_megatrons(module: Module) -> bool:
    return any(base.__module__.startswith("megatron.") for base in type(module).__mro__)


def data_parallel_wrappers(chunks: list[Module]) -> list[Module]:
    """Also those around the model, which the script may not have shown us."""
    found = [module for chunk in chunks for module in chunk.modules() if is_a(module, *_DATA_PARALLEL)]
    if found or place_in_world().size == 1:
        return found
    return [each for each in _all_wrappers() if any(inner is chunk for inner in each.modules() for chunk in chunks)]


def grid_of(chunks: list[Module], wrappers: list[Module], sharded: list[dtensors.Spec]) -> Grid:
    state = sys.modules.get("megatron.core.parallel_state")
    if state and state.is_initialized() and any(is_megatrons(each) for chunk in chunks for each in chunk.modules()):
        kinds = ("data", "tensor_model", "context", "pipeline_model", "expert_model", "expert_tensor")
        dp, tp, cp, pp, ep, expert_tp = (
            Axis(getattr(state, f"get_{kind}_parallel_rank")(), getattr(state, f"get_{kind}_parallel_world_size")())
            for kind in kinds
        )
        per_token = any(getattr(getattr(each, "config", None), "calculate_per_token_loss", False) for each in wrappers)
        scale = 1 / (dp.size * cp.size) if wrappers or dp.size * cp.size == 1 else None
        return Grid(dp, tp, cp, pp, ep, expert_tp, 1.0 if per_token else scale)
    is_fsdp = any(is_a(wrapper, "FSDPModule") for wrapper in wrappers)
    places = [dtensors.coordinates(param, is_fsdp) for param in sharded]
    tp, world = max((Axis(*place[1]) for place in places), key=lambda axis: axis.size, default=Axis()), place_in_world()
    if is_fsdp and places:
        dp = Axis(*places[0][0])
    elif group := next((vars(each).get("process_group") for each in wrappers), None):
        dp = Axis(group.rank(), group.size())
    else:
        first = int(sharded[0].device_mesh.mesh.min()) if sharded else world.rank
        size = world.size // tp.size
        return Grid(Axis(first, size), tp, gradient_scale=1.0 if size == 1 else None)
    return Grid(dp, tp, gradient_scale=1 / dp.size)


def _all_wrappers() -> Iterator[Module]:
    # By type, since isinstance wakes lazy proxies.
    modules = (each for each in gc.get_objects() if issubclass(type(each), Module))
    return (each for each in modules if "_modules" in vars(each) and is_a(each, *_DATA_PARALLEL))
