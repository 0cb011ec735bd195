"""Refuses optimizer state that was stored by position under another order of the parameters.

Fused norms and grouped experts change that order and keep the total size, so Megatron would notice nothing. Their
checkpoints get a mark, which Megatron ignores. One without a mark may be stock's, or TransformerEngine's or
MindSpeed's, which have our order: its masters tell, since they must round to the model's weights.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.megatron import versions
from mindspeed_npu.megatron.flags import spell

Function = Callable[..., Any]
# Weights, each with what the checkpoint holds in the place of its master.
Pairs = Iterable[tuple[Tensor, Tensor]]

_KEY, _VERSION = "mindspeed_npu_parameter_order", 1
_STORED_BY_NAME = ("fully_reshardable", "fully_sharded_model_space", "fsdp_dtensor")
_ADVICE = "To switch, save with sharded_state_dict, and for the distributed optimizer in a form that reshards TP"


def check(optimizer: Any, saved: dict[Any, Any], pairs: Pairs) -> None:
    """Raises unless the mark in `saved`, or else `pairs`, shows this optimizer's order. Sends nothing."""
    own, mark = _flags_of(optimizer), saved.get(_KEY)
    if mark is not None:
        if mark["version"] != _VERSION:
            raise ValueError(f"{_KEY} has version {mark['version']}, and this release reads {_VERSION}")
        if mark["flags"] != own:
            raise ValueError(
                f"the optimizer's state is stored by position, in the parameter order of {_spelled(mark['flags'])}, "
                f"and this model has that of {_spelled(own)}. {_ADVICE}"
            )
    elif own and not (optimizer.config.bf16 or optimizer.config.fp16):
        raise ValueError(
            f"the optimizer's state is stored by position, and was not saved with {_spelled(own)}. {_ADVICE}"
        )
    elif own and not all(_rounds_to(master, weight) for weight, master in pairs):
        raise ValueError(
            f"the optimizer's state is stored by position, and its masters are not this model's weights: either it "
            f"has another parameter order than {_spelled(own)}, or the model was not loaded first. {_ADVICE}"
        )


def gathered_pairs(optimizer: Any, masters: Iterable[Tensor]) -> Pairs:
    """Takes each buffer's flat masters, which lack the padding between buckets."""
    for buffer, flat in zip(optimizer.buffers, masters, strict=False):
        for param, (start, end, index) in buffer.param_index_map.items():
            padding = buffer.buckets[index].offset - sum(bucket.numel_unpadded for bucket in buffer.buckets[:index])
            yield param, flat[start - padding : end - padding]


def _flags_of(optimizer: Any) -> list[str]:
    """A module that moves its parameters from stock's place names its flag in their `reordered_by`."""
    # FSDP stores its state by name.
    if optimizer.is_stub_optimizer or versions.uses_fsdp(optimizer):
        return []
    if _is_distributed(optimizer):
        params = [param for chunk in optimizer.model_chunks for param in chunk.parameters()]
    else:
        params = [*optimizer.get_parameters(), *_flat(getattr(optimizer, "float16_groups", ()))]
    return sorted({param.reordered_by for param in params if param.requires_grad and hasattr(param, "reordered_by")})


def _mark_of(optimizer: Any) -> dict[str, Any]:
    flags = _flags_of(optimizer)
    return {_KEY: {"version": _VERSION, "flags": flags}} if flags else {}


def _spelled(flags: list[str]) -> str:
    return " with ".join(map(spell, flags)) or "stock Megatron"


def _rounds_to(master: Tensor, weight: Tensor) -> bool:
    """To either neighbour, since MindSpeed rounds ties its own way."""
    if master.numel() != weight.numel():
        return False
    limits = torch.finfo(weight.dtype)
    master, weight = (tensor.detach().cpu().float().flatten() for tensor in (master, weight))
    return torch.allclose(weight, master, rtol=limits.eps, atol=limits.tiny, equal_nan=True)


def _flat(groups: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    return [tensor for group in groups for tensor in group]


def _is_distributed(optimizer: Any) -> bool:
    return hasattr(optimizer, "gbuf_ranges")


def _inner(state_dict: dict[str, Any]) -> Any:
    """The mark rides in an entry that stock checkpoints have too, or loading those would miss a key."""
    return state_dict.get("optimizer", state_dict)


def _shard_pairs(optimizer: Any, state: dict[Any, Any]) -> Pairs:
    for index, by_dtype in enumerate(optimizer.gbuf_ranges):
        for dtypes, buckets in by_dtype.items():
            for bucket, saved in zip(buckets, state[index][dtypes], strict=False):
                shards = (shard for shard in saved if not shard["padding"])
                for (param, ranges), shard in zip(bucket["param_map"].items(), shards, strict=False):
                    yield param.detach().flatten()[ranges["param"].start : ranges["param"].end], shard["param"]


def _check_state_dict(optimizer: Any, state_dict: dict[str, Any]) -> None:
    form = state_dict.get("param_state_sharding_type")
    if not _is_distributed(optimizer):
        weights, masters = getattr(optimizer, "float16_groups", ()), state_dict.get("fp32_from_fp16_params", ())
        check(optimizer, _inner(state_dict), zip(_flat(weights), _flat(masters), strict=False))
    elif form == versions.form_by_bucket():
        check(optimizer, _inner(state_dict), _shard_pairs(optimizer, state_dict["param_state"]))
    elif form not in _STORED_BY_NAME and _KEY in _inner(state_dict):
        # The gathered state is judged when it comes, but by then the step count would have changed.
        check(optimizer, _inner(state_dict), ())


def _check_gathered(optimizer: Any, state: Any) -> None:
    def masters() -> Iterator[Tensor]:
        for index in range(len(optimizer.buffers)):
            for saved in state[index].values():
                # The legacy form has a list of buckets.
                yield saved["param"] if isinstance(saved["param"], Tensor) else torch.cat(saved["param"])

    if optimizer.data_parallel_group.rank() == 0:
        if not isinstance(state, dict):
            raise ValueError(f"the gathered state must be a dict, got {type(state).__name__}")
        check(optimizer, state, gathered_pairs(optimizer, masters()))


def _loads_all_or_nothing() -> bool:
    """If so, an error on one rank undoes the load on all, and no rank may communicate meanwhile."""
    from mindspeed_npu.megatron.optimizer.loading import current_load

    return current_load.get() is not None


def _agree(*checks: tuple[Function, Any, Any], shared: bool) -> None:
    """Runs each check on its optimizer and state. If the state is `shared` out, each replica learns of a refusal."""
    causes: list[str | None] = []
    for run, optimizer, state in checks:
        cause = None
        try:
            run(optimizer, state)
        except ValueError as refusal:
            cause = str(refusal)
        found = [cause]
        if shared and not _loads_all_or_nothing():
            found *= optimizer.data_parallel_group.size()
            dist.all_gather_object(found, cause, group=optimizer.data_parallel_group)
        causes += found
    if cause := next(filter(None, causes), None):
        raise ValueError(cause)


def _agree_on_state_dicts(members: list[Any], state_dicts: Iterable[Any]) -> None:
    pairs = [(m, state) for m, state in zip(members, state_dicts, strict=False) if not m.is_stub_optimizer]
    forms = [state.get("param_state_sharding_type") for _, state in pairs]
    _agree(*((_check_state_dict, *pair) for pair in pairs), shared=versions.form_by_bucket() in forms)
    if "dp_zero_gather_scatter" in forms and not _loads_all_or_nothing():
        _agree(*((_check_gathered, member, state["param_state"]) for member, state in pairs), shared=True)


def marking(state_dict: Function) -> Function:
    def save(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        saved = state_dict(optimizer, *args, **kwargs)
        _inner(saved).update(_mark_of(optimizer))
        return saved

    return save


def marking_gathered(get_state: Function) -> Function:
    def save(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        saved = get_state(optimizer, *args, **kwargs)
        return None if saved is None else {**saved, **_mark_of(optimizer)}

    return save


def unmarking_named(sharded_state_dict: Function) -> Function:
    def save(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject

        saved = sharded_state_dict(optimizer, *args, **kwargs)
        # State that is stored by name arrives in the loader's order, so the loader's own mark goes with it.
        if isinstance(inner := _inner(saved), dict) and _KEY in inner:
            inner[_KEY] = LocalNonpersistentObject(inner[_KEY])
        return saved

    return save


def checking(load_state_dict: Function) -> Function:
    def load(optimizer: Any, state_dict: Any) -> None:
        _agree_on_state_dicts([optimizer], [state_dict])
        load_state_dict(optimizer, state_dict)

    return load


def checking_gathered(load_state: Function) -> Function:
    def load(optimizer: Any, state_dict: Any, **kwargs: Any) -> None:
        _agree((_check_gathered, optimizer, state_dict), shared=True)
        load_state(optimizer, state_dict, **kwargs)

    return load


def checking_chain(load_state_dict: Function) -> Function:
    def load(chain: Any, state_dict: Any) -> None:
        if 1 < len(chain.chained_optimizers) == len(state_dict) and not _loads_all_or_nothing():
            states = [state_dict[key] for key in sorted(state_dict)] if isinstance(state_dict, dict) else state_dict
            _agree_on_state_dicts(chain.chained_optimizers, states)
        load_state_dict(chain, state_dict)

    return load


def checking_chain_file(load_parameter_state: Function) -> Function:
    def load(chain: Any, filename: str, **kwargs: Any) -> None:
        members = {index: member for index, member in enumerate(chain.chained_optimizers) if _is_distributed(member)}
        if len(members) > 1 and any(map(_flags_of, members.values())) and not _loads_all_or_nothing():
            reads = any(member.data_parallel_group.rank() == 0 for member in members.values())
            states = torch.load(filename, map_location="cpu", weights_only=True, mmap=True) if reads else None
            _agree(*((_check_gathered, m, states and states[index]) for index, m in members.items()), shared=True)
        load_parameter_state(chain, filename, **kwargs)

    return load
