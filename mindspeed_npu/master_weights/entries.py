"""One parameter's entry in `optimizer.state`, and its plain form in a state dict.

Both have the same keys, since torch.distributed.checkpoint asks the one what to read from the other. So the live
"master" holds what the weight lacks: the residual of bf16, the whole master of fp16, and nothing of a wider dtype.

Wrappers and trainers write to `optimizer.state` directly. An entry may thus be in any form, on any device.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.master_weights.moments import (
    MOMENTS,
    CompressedMoment,
    is_worth_compressing,
    plain_moment,
    stored_moment,
    zero_moment,
)
from mindspeed_npu.master_weights.scaling import is_device_count
from mindspeed_npu.master_weights.shards import is_distributed, shard_for, shard_of, spread_like
from mindspeed_npu.master_weights.split import merge_master, residual_size, split_master, zero_residual

Entry = dict[str, Any]
ALL_MOMENTS = (*MOMENTS, "max_exp_avg_sq")
OWN_KEYS = ("step", "master", *ALL_MOMENTS)
_to_host = ContextVar("to_host", default=False)


def master_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def moment_names(entry: Entry, amsgrad: bool = False) -> tuple[str, ...]:
    return ALL_MOMENTS if amsgrad or ALL_MOMENTS[-1] in entry else MOMENTS


def following(weight: Tensor, master: Tensor) -> Tensor:
    """`master` where it rounds to `weight`, and `weight` where that has been written since."""
    # Ascend would compare int16 on its scalar cores.
    rounded, written = (each.view(torch.int16).int() for each in (master.to(weight.dtype), weight))
    return torch.where(rounded == written, master, weight.float())


def master_of(param: Tensor, entry: Entry) -> Tensor:
    """A copy of this rank's shard of the master."""
    weight, kept = shard_of(param).detach(), entry.get("master")
    if isinstance(kept, Tensor) and weight.dtype != master_dtype(weight):
        if _is_residual(kept, weight):
            return merge_master(weight, kept.to(weight.device))
        if kept.is_floating_point() and kept.shape == param.shape:
            return following(weight, shard_for(param, kept).to(weight.device, torch.float32))
    return weight.to(master_dtype(weight), copy=True)


@contextmanager
def copying_to_host() -> Iterator[None]:
    """State dicts that are taken inside go to the host, a parameter at a time."""
    token = _to_host.set(True)
    try:
        yield
    finally:
        _to_host.reset(token)


def plain(param: Tensor, entry: Entry, amsgrad: bool) -> Entry:
    """A copy of `entry` in ordinary tensors that are laid out as `param`."""
    shards = {"master": master_of(param, entry)}
    shards |= {name: moment_shard(param, entry.get(name), copied=True) for name in moment_names(entry, amsgrad)}
    # `data` counts writes from zero, by which `saved` tells what a loader has filled.
    tensors = {name: spread_like(param, shard.data) for name, shard in shards.items()}
    if _to_host.get():
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    return {"step": step_count(entry.get("step", 0)), **tensors, **copy.deepcopy(others(entry))}


def live(param: Tensor, entry: Entry, master: Tensor | None, amsgrad: bool, compress: bool, among: int) -> Entry:
    """A copy of `entry` in the form that a step works on. `master` is a shard, or None where it equals the weight."""
    weight = shard_of(param).detach()
    made: Entry = {"step": step_count(entry.get("step", 0)), "master": kept_of(param, master)}
    compress = _is_compressed(weight, compress, among)
    for name in moment_names(entry, amsgrad):
        if name in entry or not compress:
            moment = stored_moment(moment_shard(param, entry.get(name)), weight.device, compress, among)
        else:
            moment = zero_moment(weight, compress, among)
        made[name] = spread_like(param, moment) if isinstance(moment, Tensor) else moment
    return made


def is_live(param: Tensor, entry: Entry, amsgrad: bool, compress: bool, among: int) -> bool:
    """Whether a step can take `entry` as it is. Its moments are known to have the right shape."""
    weight, kept, step = shard_of(param), entry.get("master"), entry.get("step")
    if not (isinstance(step, Tensor) and isinstance(kept, Tensor)):
        return False
    if not (step.is_cpu or (is_device_count(step) and step.device == weight.device)):
        return False
    if weight.dtype == torch.bfloat16:
        is_kept = _is_residual(kept, weight) and kept.device == weight.device
    else:
        is_kept = _is_ready(kept, param) if weight.dtype == torch.float16 else not kept.numel()
    moments = [entry.get(name) for name in moment_names(entry, amsgrad)]
    if not _is_compressed(weight, compress, among):
        return is_kept and all(_is_ready(moment, param) for moment in moments)
    form = weight.device, getattr(moments[0], "spans", None)
    return is_kept and all(isinstance(m, CompressedMoment) and (m.device, m.spans) == form for m in moments)


def _is_compressed(weight: Tensor, compress: bool, among: int) -> bool:
    can = compress and master_dtype(weight) == torch.float32 and weight.numel() > 0
    return can and is_worth_compressing(weight.numel(), weight.device, among)


def step_count(count: float | Tensor) -> Tensor:
    """As torch keeps it. A checkpoint loader fills a tensor in place."""
    return torch.tensor(float(count), dtype=torch.float32, device="cpu")


def _is_residual(kept: Tensor, weight: Tensor) -> bool:
    return (weight.dtype, kept.dtype, kept.shape) == (torch.bfloat16, torch.int16, (residual_size(weight.numel()),))


def _is_ready(value: object, param: Tensor) -> bool:
    return (
        isinstance(value, Tensor)
        and (value.shape, value.dtype, value.device) == (param.shape, master_dtype(param), param.device)
        and getattr(value, "placements", None) == getattr(param, "placements", None)
        and shard_of(value).is_contiguous()
    )


def kept_of(param: Tensor, master: Tensor | None) -> Tensor:
    """The live "master"."""
    weight = shard_of(param).detach()
    if weight.dtype == torch.bfloat16:
        return zero_residual(weight) if master is None else split_master(master)[1]
    if weight.dtype == torch.float16:
        source = weight if master is None else master
        return spread_like(param, source.to(torch.float32, copy=True, memory_format=torch.contiguous_format))
    return weight.new_empty(0)


def moment_shard(param: Tensor, value: Tensor | CompressedMoment | None, *, copied: bool = False) -> Tensor:
    weight = shard_of(param)
    if value is None:
        return torch.zeros(weight.shape, dtype=master_dtype(weight), device=weight.device)
    if isinstance(value, Tensor):
        return shard_for(param, value).detach().to(weight.device, master_dtype(weight), copy=copied)
    return plain_moment(value, weight.device).to(master_dtype(weight))


def others(entry: Entry) -> Entry:
    """What the user keeps there."""
    return {name: value for name, value in entry.items() if name not in OWN_KEYS}


def require_fit(name: str, value: object, param: Tensor) -> None:
    """The kernels trust their operands' lengths, and a parameter's `data` can be replaced between steps."""
    if not isinstance(value, Tensor | CompressedMoment):
        raise ValueError(f"{name} is missing, or is not a tensor")
    shape = (param if isinstance(value, Tensor) else shard_of(param)).shape
    if value.shape != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but its parameter has {tuple(shape)}")
    if is_distributed(value) and value.device_mesh != getattr(param, "device_mesh", None):
        raise ValueError(f"{name} is a DTensor on another mesh than its parameter")


def require_moments(param: Tensor, entry: Entry) -> None:
    for name in ALL_MOMENTS:
        if name in entry:
            require_fit(name, entry[name], param)
