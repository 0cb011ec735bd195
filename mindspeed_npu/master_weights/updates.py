"""One AdamW step on many parameters, a batch at a time: by our kernels where they apply, and else by torch's."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from mindspeed_npu.backends import masters as kernels
from mindspeed_npu.backends.masters.joining import joined
from mindspeed_npu.master_weights import checks, entries
from mindspeed_npu.master_weights.batches import Batch, Member, batches
from mindspeed_npu.master_weights.entries import Entry
from mindspeed_npu.master_weights.moments import MOMENTS
from mindspeed_npu.master_weights.packed import updated_packed
from mindspeed_npu.master_weights.scaling import Scaling, count_key, spread_count
from mindspeed_npu.master_weights.shards import shard_of
from mindspeed_npu.master_weights.split import SplitMaster, flat
from mindspeed_npu.observers import is_observed

Group = dict[str, Any]


def is_plain(group: Group) -> bool:
    return group.get("decoupled_weight_decay", True) and not (group.get("amsgrad") or group.get("maximize"))


def split_member(master: SplitMaster, grad: Tensor, state: dict[str, Any]) -> Member:
    """`state` has the moments and the step count."""
    return _checked(Member(master.weight, master, flat(grad), [state[name] for name in MOMENTS], state))


def member_of(param: Tensor, grad: Tensor, entry: Entry, group: Group) -> Member:
    """This rank's shard of `param`, with the same shard of its gradient; copies, if they must be. `entry` is live."""
    weight, grad = flat(shard_of(param)), flat(grad.resolve_conj())
    moments = [shard_of(entry[name]) for name in (entries.ALL_MOMENTS if group["amsgrad"] else MOMENTS)]
    if weight.dtype == torch.bfloat16:
        return _checked(Member(weight, SplitMaster.over(weight, entry["master"]), grad, moments, entry))
    master = shard_of(entry["master"]).view(-1) if weight.dtype == torch.float16 else weight
    return Member(weight, master, grad, moments, entry)


def _checked(member: Member) -> Member:
    for name, moment in zip(MOMENTS, member.moments, strict=False):
        checks.require_moment(name, moment, member.weight)
    return member


def update(members: Iterable[Member], group: Group, among: int, scale: float | Scaling = 1.0) -> None:
    """Steps members that share no memory, after multiplying their gradients in place. `Scaling` needs a plain group."""
    cohorts: defaultdict[Hashable, list[Member]] = defaultdict(list)
    for member in members:
        cohorts[member.weight.device, member.weight.dtype, count_key(member.state["step"])].append(member)
    for cohort in cohorts.values():
        _update_cohort(cohort, group, among, scale)


def _update_cohort(members: list[Member], group: Group, among: int, scale: float | Scaling) -> None:
    """They have one device, dtype and step count."""
    weight, count, states = members[0].weight, members[0].state["step"], [member.state for member in members]
    settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    step = kernels.AdamWStep(0 if isinstance(scale, Scaling) else int(count) + 1, *map(float, settings))
    is_fused = is_plain(group) and weight.dtype == torch.bfloat16
    in_place = is_fused and kernels.updates_in_place(weight)
    work = kernels.Update((), step)
    if isinstance(scale, Scaling):
        factors, count = scale.factors(count, step, weight.device)
        work = work._replace(factors=factors)
    elif in_place and not is_observed():
        work = work._replace(scale=scale)
    elif scale != 1:
        torch._foreach_mul_([member.grad for member in members], scale)

    for batch in batches(members, among, in_place):
        if in_place and updated_packed(batch, work):
            continue
        with batch.moments() as moments:
            if is_fused:
                _by_kernels(batch, moments, work)
            else:
                _by_torch(batch, moments, work, group)
        del moments
    if isinstance(scale, Scaling):
        spread_count(count, states)
    else:
        for state in states:
            state["step"] = state["step"] + 1


def _by_kernels(batch: Batch, moments: list[list[Tensor]], work: kernels.Update) -> None:
    members = zip(batch.members, *moments, strict=True)
    runs = [kernels.Run._make((*member.master, member.grad, *own)) for member, *own in members]
    if len(runs) > 1 or work.scale != 1 or work.factors is not None:
        kernels.adamw_many(work._replace(runs=runs))
    else:
        grad = runs[0].grad if runs[0].grad.dtype == torch.bfloat16 else runs[0].grad.float()
        kernels.adamw(*runs[0]._replace(grad=grad), work.step)


def _by_torch(batch: Batch, moments: list[list[Tensor]], work: kernels.Update, group: Group) -> None:
    with ExitStack() as stack:
        master = stack.enter_context(batch.master())
        grad = stack.enter_context(joined([each.grad for each in batch.members], changed=work.factors is not None))
        whole = [stack.enter_context(joined(each)) for each in moments]
        if work.factors is not None:
            kernels.guarded_adamw(master, grad, whole[0], whole[1], work.step, work.factors)
        else:
            numbers = {name: float(group[name]) for name in checks.SCALARS} | {"betas": [*map(float, group["betas"])]}
            _adam(master, grad.to(master.dtype), whole, entries.step_count(work.step.number - 1), group | numbers)


def differentiable_update(param: Tensor, grad: Tensor, entry: Entry, group: Group) -> None:
    """On whole tensors that autograd follows, so never on compressed ones."""
    names = entries.moment_names(entry, group["amsgrad"])
    entry.update({"step": entries.step_count(entry.get("step", 0)), "master": entries.kept_of(param, None)})
    for name in names:
        if not isinstance(entry.get(name), Tensor):
            entry[name] = entries.moment_shard(param, entry.get(name))
    _adam(param, grad.to(param.dtype), [entry[name] for name in names], entry["step"], group)


def _adam(master: Tensor, grad: Tensor, moments: list[Tensor], step: Tensor, group: Group) -> None:
    names = (*checks.SCALARS, "amsgrad", "maximize", "differentiable", "decoupled_weight_decay")
    settings = {name: group[name] for name in names} | dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    adam([master], [grad], moments[:1], moments[1:2], moments[2:], [step], foreach=False, **settings)
