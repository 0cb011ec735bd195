"""Turns a saved state into what this optimizer would have saved, or raises ValueError. Changes and sends nothing."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.megatron import versions
from mindspeed_npu.megatron.optimizer import parameter_order
from mindspeed_npu.megatron.optimizer.foreign import buffers, groups, halves
from mindspeed_npu.megatron.optimizer.foreign.groups import MASTERS
from mindspeed_npu.megatron.optimizer.parameter_order import KEY, Pairs
from mindspeed_npu.megatron.protocols.optimizers import DistOptimizer, Optimizer, is_distributed, is_float16

FORM = "param_state_sharding_type"
STORED_BY_NAME = ("fully_reshardable", "fully_sharded_model_space", "fsdp_dtensor")
_OLD_NAMES = {"optimizer_state_dict": "optimizer", "fp32_from_fp16": MASTERS}


def own_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    if versions.uses_fsdp(optimizer):
        return state_dict
    if not (is_distributed(optimizer) or is_float16(optimizer)):
        parameter_order.check(optimizer, state_dict, ())
        return groups.with_settings(optimizer.optimizer, parameter_order.opened(state_dict))
    state_dict = {_OLD_NAMES.get(name, name): value for name, value in state_dict.items()}
    inner = state_dict["optimizer"] = parameter_order.opened(state_dict["optimizer"])
    if is_distributed(optimizer):
        _check_distributed(optimizer, state_dict)
        if state_dict.get(FORM) == "dp_zero_gather_scatter":
            state_dict["param_state"] = own_gathered(optimizer, state_dict["param_state"])
    elif is_float16(optimizer):
        if KEY not in inner:
            state_dict = groups.converted(optimizer, state_dict)
        pairs = zip(chain(*optimizer.float16_groups), chain(*state_dict[MASTERS]), strict=False)
        parameter_order.check(optimizer, inner, pairs)
    return {**state_dict, "optimizer": groups.with_settings(optimizer.optimizer, state_dict["optimizer"])}


def own_gathered(optimizer: DistOptimizer, state: Any, legacy: bool = False) -> Any:
    """Only a group's first rank has this state. The `legacy` format has a list of buckets in place of each tensor."""
    if optimizer.data_parallel_group.rank():
        return state
    if not isinstance(state, dict):
        raise ValueError(f"the gathered state must be a dict, got {type(state).__name__}")
    if KEY in state:
        parameter_order.check(optimizer, state, ())
    if not legacy:
        state = buffers.converted(optimizer, parameter_order.opened_gathered(state), is_ours=KEY in state)
    parameter_order.check(optimizer, state, _gathered_pairs(optimizer, state))
    return state


def _check_distributed(optimizer: DistOptimizer, state_dict: dict[str, Any]) -> None:
    inner, form = state_dict["optimizer"], state_dict.get(FORM)
    if form == versions.form_by_bucket():
        parameter_order.check(optimizer, inner, _shard_pairs(optimizer, state_dict["param_state"]))
    elif form not in STORED_BY_NAME and KEY in inner:
        # The gathered state is judged when it comes, but by then the step count would have changed.
        parameter_order.check(optimizer, inner, ())
    if form not in (None, "dp_zero_gather_scatter"):
        largest = max(_masters_in(state_dict.get("param_state")), key=Tensor.numel, default=None)
        if largest is not None and halves.looks_split(largest):
            raise ValueError(halves.UNREADABLE)


def _masters_in(state: object) -> Iterator[Tensor]:
    if isinstance(state, list):
        yield from chain.from_iterable(map(_masters_in, state))
    elif isinstance(state, dict) and not state.get("padding"):
        for name, value in state.items():
            yield from [value] if name in ("param", "fp32_param") and isinstance(value, Tensor) else _masters_in(value)


def _shard_pairs(optimizer: DistOptimizer, state: dict[Any, Any]) -> Pairs:
    for index, by_dtype in enumerate(optimizer.gbuf_ranges):
        for dtypes, buckets in by_dtype.items():
            for bucket, saved in zip(buckets, state[index][dtypes], strict=False):
                shards = (shard for shard in saved if not shard["padding"])
                for (param, ranges), shard in zip(bucket["param_map"].items(), shards, strict=False):
                    yield param.detach().flatten()[ranges["param"].start : ranges["param"].end], shard["param"]


def _gathered_pairs(optimizer: DistOptimizer, state: dict[Any, Any]) -> Pairs:
    for index, buffer in enumerate(optimizer.buffers):
        for saved in state[index].values():
            masters = saved["param"] if isinstance(saved["param"], Tensor) else torch.cat(saved["param"])
            yield from ((piece.param, masters[place]) for piece, place in buffers.own_layout(buffer).places())
