"""Wrappers of the methods that save and load Megatron's optimizers. They are in force with no flag on."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.megatron import versions
from mindspeed_npu.megatron.optimizer import intake, parameter_order
from mindspeed_npu.megatron.optimizer.foreign import buffers
from mindspeed_npu.megatron.optimizer.loading import current_load
from mindspeed_npu.megatron.optimizer.parameter_order import KEY
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.optimizers import (
    DistOptimizer,
    Optimizer,
    OptimizerChain,
    is_chain,
    is_distributed,
)

# Megatron reads its own `state_dict()` while it makes a sharded one.
_is_sharding = ContextVar("is_sharding", default=False)


def _inner(state_dict: dict[str, Any]) -> Any:
    """The mark rides in an entry that stock checkpoints have too, or loading those would miss a key."""
    return state_dict.get("optimizer", state_dict)


def saving(state_dict: Function) -> Function:
    def save(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        # As the dense part of a chain is if only experts are trained.
        if optimizer.is_stub_optimizer:
            return {}
        saved = state_dict(optimizer, *args, **kwargs)
        _inner(saved).update(parameter_order.mark_of(optimizer))
        if not _is_sharding.get():
            parameter_order.seal(_inner(saved))
        return saved

    return save


def saving_gathered(get_state: Function) -> Function:
    def save(optimizer: DistOptimizer, *args: object, **kwargs: object) -> object:
        if optimizer.is_stub_optimizer or (saved := get_state(optimizer, *args, **kwargs)) is None:
            return None
        saved = {**saved, **parameter_order.mark_of(optimizer), **buffers.recorded_places(optimizer)}
        if not _is_sharding.get():
            parameter_order.seal_gathered(saved)
        return saved

    return save


def sharding(sharded_state_dict: Function) -> Function:
    def save(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject

        token = _is_sharding.set(True)
        try:
            saved = sharded_state_dict(optimizer, *args, **kwargs)
        finally:
            _is_sharding.reset(token)
        if isinstance(inner := _inner(saved), ShardedObject):
            parameter_order.seal(inner.data)
        elif isinstance(inner, dict) and KEY in inner:
            # State that is stored by name arrives in the loader's order, so the loader's own mark goes with it.
            inner[KEY] = LocalNonpersistentObject(inner[KEY])
        is_loading = args[1] if len(args) > 1 else kwargs.get("is_loading")
        if is_loading and _is_read_in_place(optimizer, saved.get(intake.FORM)):
            _read_into_copies(saved["param_state"])
        return saved

    return save


def _is_read_in_place(optimizer: Optimizer, form: str | None) -> bool:
    """An adapted optimizer hands out copies anyway, and one that offloads would keep those that it is given."""
    if form in (None, "fully_reshardable") or hasattr(optimizer, "adapt"):
        return False
    return isinstance(optimizer.optimizer, torch.optim.Adam) and not versions.uses_fsdp(optimizer)


def _read_into_copies(param_state: object) -> None:
    """Megatron would read straight into the optimizer, before the state could be refused."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    for entry in nested_values(param_state):
        if hasattr(entry, "replica_id") and isinstance(entry.data, Tensor):
            entry.data = entry.data.detach().to("cpu", copy=True)


def _agreed(intakes: Iterable[tuple[Any, Callable[[], Any]]], shared: bool) -> list[Any]:
    """The result of each optimizer's intake. If the state is `shared` out, each replica learns of a refusal."""
    if not shared or current_load.get() is not None:
        return [take() for _, take in intakes]
    results, causes, error = [], [], None
    for optimizer, take in intakes:
        cause = None
        try:
            results.append(take())
        except Exception as raised:  # noqa: BLE001  Raised again below, once the other ranks know.
            error, cause = raised, f"{type(raised).__name__}: {raised}"
        found = [cause] * optimizer.data_parallel_group.size()
        dist.all_gather_object(found, cause, group=optimizer.data_parallel_group)
        causes += found
    if cause := next(filter(None, causes), None):
        raise ValueError(f"the optimizer's state was not loaded, since a replica met {cause}") from error
    return results


def _own_state_dicts(members: list[Optimizer], state_dicts: Iterable[Any]) -> list[Any]:
    pairs = [(m, state) for m, state in zip(members, state_dicts, strict=True) if not m.is_stub_optimizer]
    intakes = [(member, partial(intake.own_state_dict, member, state)) for member, state in pairs]
    results = iter(_agreed(intakes, shared=any(intake.FORM in state for _, state in pairs)))
    return [{} if member.is_stub_optimizer else next(results) for member in members]


def loading(load_state_dict: Function) -> Function:
    def load(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if not optimizer.is_stub_optimizer:
            load_state_dict(optimizer, *_own_state_dicts([optimizer], [state_dict]))

    return load


def loading_gathered(load_state: Function) -> Function:
    def load(optimizer: DistOptimizer, state_dict: object, *, update_legacy_format: bool = False) -> None:
        take = partial(intake.own_gathered, optimizer, state_dict, update_legacy_format)
        load_state(optimizer, *_agreed([(optimizer, take)], shared=True), update_legacy_format=update_legacy_format)

    return load


def loading_chain(load_state_dict: Function) -> Function:
    def load(chain: OptimizerChain, state_dict: Any) -> None:
        members = chain.chained_optimizers
        is_flat = not any(map(is_chain, members))
        if not (1 < len(members) == len(state_dict) and is_flat):
            load_state_dict(chain, state_dict)
            return
        states = [state_dict[key] for key in sorted(state_dict)] if isinstance(state_dict, dict) else state_dict
        if current_load.get() is None:
            states = _own_state_dicts(members, states)
        if any(member.is_stub_optimizer for member in members):
            # Megatron would go on to compare step counts, which a stub lacks.
            for member, state in zip(members, states, strict=True):
                member.load_state_dict(state)
        else:
            load_state_dict(chain, states)

    return load


def loading_chain_file(load_parameter_state: Function) -> Function:
    def load(chain: OptimizerChain, filename: str, *, update_legacy_format: bool = False) -> None:
        members = {index: member for index, member in enumerate(chain.chained_optimizers) if is_distributed(member)}
        if len(chain.chained_optimizers) == 1 or not members:
            load_parameter_state(chain, filename, update_legacy_format=update_legacy_format)
            return
        states: list[object] = []

        def take(index: int) -> object:
            if members[index].data_parallel_group.rank():
                return None
            if not states:
                states.extend(torch.load(filename, map_location="cpu", weights_only=True))
            return intake.own_gathered(members[index], states[index], update_legacy_format)

        taken = _agreed([(member, partial(take, index)) for index, member in members.items()], shared=True)
        for member, state in zip(members.values(), taken, strict=True):
            member.load_parameter_state_from_dp_zero(state, update_legacy_format=update_legacy_format)

    return load
