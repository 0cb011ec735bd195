"""Writes what MindSpeed would have saved for a job's state, by its own rules. It uses none of the importer's code.

Those rules are its default layers, its AdamW, and the memory that --reuse-fp32-param keeps. Files that its own code
wrote on megatron-core 0.12.1 have the same form.
"""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

from conformance.training.job import saved_states

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Writer:
    # 0 is the non-distributed optimizer.
    ranks: int
    reuse: bool = True
    deterministic: bool = False
    # Whether the weights were gathered after the last step, which overlap leaves to the next forward pass.
    gathered: bool = True
    # --param-and-grad-buffer-pad, in bytes.
    pad: int | None = None


class Saved(NamedTuple):
    weight: torch.Tensor
    residual: torch.Tensor
    master: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor


def _split(writer, master, exp_avg, exp_avg_sq):
    bits = master.view(torch.int32).long()
    is_corrected = (bits & 0x1FFFF == 0x8000) & writer.deterministic
    shifted = bits + 0x8000 - is_corrected.long()
    weight = (shifted >> 16).short() if writer.reuse else master.bfloat16().view(torch.int16)
    second = torch.where(is_corrected | (not writer.deterministic), exp_avg_sq, -exp_avg_sq)
    return Saved(weight, shifted.short(), master, exp_avg, second)


def parameters(writer, job):
    """By name, in MindSpeed's order. `job` has fused norms, grouped experts and the non-distributed optimizer."""
    states, found = dict(saved_states(*job.optimizer.chained_optimizers)), {}
    for name, param in job.models[0].named_parameters():
        tensors = [states[param][key].detach().to("cpu", copy=True) for key in ("param", *MOMENTS)]
        if not (match := re.fullmatch(r"(.*experts\.)weight(\d)", name)):
            found[name] = _split(writer, *tensors)
            continue
        count, hidden = job.run.model.experts, job.run.model.hidden
        for expert in range(count):
            shape = (count, hidden, -1) if match[2] == "1" else (count, -1, hidden)
            matrices = [tensor.view(shape)[expert].T.contiguous() for tensor in tensors]
            found[f"{match[1]}linear_fc{match[2]}.weight{expert}"] = _split(writer, *matrices)
    return found


def model_file(saved, job):
    others = {name: value for name, value in job.models[0].state_dict().items() if name.endswith("_extra_state")}
    return others | {name: each.weight.view(torch.bfloat16) for name, each in saved.items()}


def _alone(writer, saved):
    if not writer.reuse:
        return saved.master
    return torch.cat([saved.residual.flatten(), saved.weight.flatten()]).view(torch.float32).view(saved.master.shape)


def optimizer_file(writer, saved, job, steps):
    """The groups stand in the other order than the job's, as they do on a later pipeline stage."""
    torch_only = ("params", "step", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
    groups = [{k: v for k, v in each.items() if k not in torch_only} for each in job.optimizer.param_groups[::-1]]
    groups = [{**group, "step": steps} for group in groups]
    if writer.ranks:
        return {"optimizer": {"param_groups": groups}}
    members = [[each for each in saved.values() if (each.master.dim() > 1) == bool(g["wd_mult"])] for g in groups]
    state = {}
    for group, own in zip(groups, members, strict=True):
        group["params"] = list(range(len(state), len(state) + len(own)))
        state |= {i: {name: getattr(each, name) for name in MOMENTS} for i, each in enumerate(own, len(state))}
    masters = [[_alone(writer, each) for each in own] for own in members]
    return {"optimizer": {"state": state, "param_groups": groups}, "fp32_from_fp16_params": masters}


def gathered_file(writer, saved, bucket_size):
    even = 2 if writer.reuse and not writer.pad else 1
    buckets, end = [[]], 0
    for each in reversed(saved.values()):
        start = math.ceil(end / (64 * even)) * 64 * even
        buckets[-1].append((slice(start, end := start + each.master.numel()), each))
        if bucket_size and end >= bucket_size:
            buckets, end = [*buckets, []], 0
    unit = writer.ranks * writer.pad // 2 if writer.pad else even * math.lcm(writer.ranks, 128)
    parts = [_bucket(writer, bucket, unit) for bucket in buckets if bucket]
    tensors = {name: torch.cat([part[name] for part in parts]) for name in ("param", *MOMENTS)}
    state = {0: {(torch.bfloat16, torch.float32): {**tensors, "numel_unpadded": len(tensors["param"])}}}
    if writer.reuse and writer.ranks > 1:
        by_rank = [part["residual"].chunk(writer.ranks)[rank] for rank in range(writer.ranks) for part in parts]
        state["shard_main_param_res"] = [torch.cat(by_rank).view(torch.float16)]
    return {**state, "buckets_coalesced": True}


def _bucket(writer, members, unit):
    used = members[-1][0].stop

    def spread(values_of, dtype=torch.float32):
        whole = torch.zeros(math.ceil(used / unit) * unit, dtype=dtype)
        for place, each in members:
            whole[place] = values_of(place, each).flatten()
        return whole

    weights, residual = (spread(lambda _, each, i=i: each[i], torch.int16) for i in (0, 1))
    if writer.reuse and writer.ranks > 1:
        shards, memory = weights.chunk(writer.ranks), []
        for rank, own in enumerate(shards):
            left_over = own if rank else ~own
            borrowed = shards[abs(rank - 1)] if writer.gathered else left_over
            memory += [borrowed, own] if rank else [own, borrowed]
        param = spread(lambda place, _: torch.cat(memory).view(torch.float32)[place])
    else:
        param = spread(lambda _, each: _alone(writer, each))
    moments = {name: spread(lambda _, each, name=name: getattr(each, name))[:used] for name in MOMENTS}
    return {"param": param[:used], **moments, "residual": residual}
