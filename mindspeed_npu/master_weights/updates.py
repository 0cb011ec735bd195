"""One AdamW step on one parameter: by our kernels where they apply, and else by torch's, a piece at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from mindspeed_npu.backends import masters as kernels
from mindspeed_npu.master_weights import checks, entries
from mindspeed_npu.master_weights.entries import Entry
from mindspeed_npu.master_weights.moments import MOMENTS, moment_pieces
from mindspeed_npu.master_weights.pieces import pieces
from mindspeed_npu.master_weights.shards import shard_of
from mindspeed_npu.master_weights.split import SplitMaster, flat


def fused_update(master: SplitMaster, grad: Tensor, state: dict[str, Any], group: dict[str, Any], among: int) -> None:
    """Takes one AdamW step on `master` and on the moments and step count in `state`."""
    _require_moments(state, master.weight)
    settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    step = kernels.AdamWStep(int(state["step"]) + 1, *map(float, settings))
    grad = flat(grad)
    dtype = torch.bfloat16 if grad.dtype == torch.bfloat16 else torch.float32
    for span, exp_avg, exp_avg_sq in moment_pieces(state, among):
        kernels.adamw(*master.part(span), grad[span].to(dtype), exp_avg, exp_avg_sq, step)
    state["step"] = state["step"] + 1


def _require_moments(state: dict[str, Any], weight: Tensor) -> None:
    for name in MOMENTS:
        checks.require_moment(name, state[name], weight)


def update(param: Tensor, grad: Tensor, entry: Entry, group: dict[str, Any], among: int) -> None:
    """Steps this rank's shard of `param` by the same shard of its gradient. `entry` is live."""
    shard = shard_of(param)
    weight, state = flat(shard), {name: shard_of(entry[name]) for name in entries.OWN_KEYS if name in entry}
    is_plain = group["decoupled_weight_decay"] and not (group["amsgrad"] or group["maximize"])
    if is_plain and weight.dtype == torch.bfloat16:
        fused_update(SplitMaster.over(weight, state["master"]), grad, state, group, among)
    else:
        _update_by_torch(weight, flat(grad.resolve_conj()), state, group, among)
    entry["step"] = state["step"]
    if not shard.is_contiguous():
        shard.copy_(weight.view(shard.shape))
    # Compiled kernels write behind autograd's back, which would let a stale graph run on the new weights.
    torch.autograd.graph.increment_version(param)


def differentiable_update(param: Tensor, grad: Tensor, entry: Entry, group: dict[str, Any]) -> None:
    """On whole tensors that autograd follows, so never on compressed ones."""
    names = entries.moment_names(entry, group["amsgrad"])
    entry.update({"step": entries.step_count(entry.get("step", 0)), "master": entries.kept_of(param, None)})
    for name in names:
        if not isinstance(entry.get(name), Tensor):
            entry[name] = entries.moment_shard(param, entry.get(name))
    _adam(param, grad.to(param.dtype), [entry[name] for name in names], entry["step"], group)


def _update_by_torch(weight: Tensor, grad: Tensor, state: Entry, group: dict[str, Any], among: int) -> None:
    group = {**group, **{name: float(group[name]) for name in checks.SCALARS}, "betas": [*map(float, group["betas"])]}
    held = [state[name] for name in (entries.ALL_MOMENTS if group["amsgrad"] else MOMENTS)]
    is_plain = isinstance(held[0], Tensor)
    for span in pieces(len(weight), among) if is_plain else held[0].spans:
        moments = [moment.view(-1)[span] if is_plain else moment.read(span) for moment in held]
        master = weight[span]
        if weight.dtype == torch.bfloat16:
            master = SplitMaster.over(weight, state["master"]).part(span).read()
        elif weight.dtype == torch.float16:
            master = state["master"].view(-1)[span]
            master.copy_(entries.following(weight[span], master))
        _adam(master, grad[span].to(master.dtype), moments, state["step"].clone(), group)
        if weight.dtype == torch.bfloat16:
            SplitMaster.over(weight, state["master"]).part(span).write(master)
        elif weight.dtype == torch.float16:
            weight[span] = master
        for moment, values in zip(held, moments, strict=True):
            if not is_plain:
                moment.write(span, values)
    state["step"] = state["step"] + 1


def _adam(master: Tensor, grad: Tensor, moments: list[Tensor], step: Tensor, group: dict[str, Any]) -> None:
    names = (*checks.SCALARS, "amsgrad", "maximize", "differentiable", "decoupled_weight_decay")
    settings = {name: group[name] for name in names} | dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    adam([master], [grad], moments[:1], moments[1:2], moments[2:], [step], foreach=False, **settings)
