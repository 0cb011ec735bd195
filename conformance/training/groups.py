"""Megatron's process groups, made once for a world and reused by every layout."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar
from unittest import mock

import torch.distributed as dist
from megatron.core import parallel_state

from conformance.ranks import at_world_end
from conformance.training.description import Layout

T = TypeVar("T")

_groups: dict[tuple[tuple[int, ...], str | None], dist.ProcessGroup] = {}


def parallel_globals() -> dict[str, object]:
    """All that Megatron remembers about the layout. `restore` brings it back."""
    return {name: value for name, value in vars(parallel_state).items() if name.startswith("_") and name.isupper()}


def restore(state: dict[str, object]) -> None:
    vars(parallel_state).update(state)


_UNINITIALIZED = parallel_globals()


def use_layout(layout: Layout) -> None:
    """Initializes Megatron's model parallelism, in place of any earlier one. Call `enable` first.

    Do not follow it with `destroy_model_parallel`, which would destroy groups that later cases use.
    """
    restore(_UNINITIALIZED)
    # A layout asks for some thirty groups, over only a few sets of ranks.
    with mock.patch.object(dist, "new_group", partial(_group, dist.new_group)):
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            virtual_pipeline_model_parallel_size=layout.virtual_stages if layout.virtual_stages > 1 else None,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.expert_tp,
        )


def host_group() -> dist.ProcessGroup:
    """All ranks, for host tensors: what compares results does not depend on the device's collectives."""
    return _group(dist.new_group, list(range(dist.get_world_size())), backend="gloo")


def from_every_rank(own: T) -> list[T]:
    everyones = [own] * dist.get_world_size()
    dist.all_gather_object(everyones, own, group=host_group())
    return everyones


def _group(
    new_group: Callable[..., dist.ProcessGroup], ranks: list[int], backend: str | None = None, **keywords: object
) -> dist.ProcessGroup:
    key = (tuple(ranks), backend)
    if not _groups:
        at_world_end(_forget)
    if key not in _groups:
        _groups[key] = new_group(ranks, backend=backend, **keywords)
    return _groups[key]


def _forget() -> None:
    _groups.clear()
    restore(_UNINITIALIZED)
