"""Reads a state dict of ours or of torch's AdamW, and refuses one that does not fit."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_npu.master_weights import checks
from mindspeed_npu.master_weights.entries import OWN_KEYS, Entry, moment_names, others, require_fit
from mindspeed_npu.master_weights.moments import MOMENTS
from mindspeed_npu.master_weights.shards import shard_for, shard_of

VERSION = 1
# A "master" beside AdamW's moments is stale: AdamW carried it along, or it is left in the target of a partial load.
# These keys of a group tell: AdamW makes them bools, and we ints. Older releases of torch have only the second.
MARK = "decoupled_weight_decay"
MARKS = (MARK, "differentiable")


class Saved(NamedTuple):
    """`entries` has a "master" only where the weight is to be restored. `others` belong to no parameter."""

    entries: dict[Tensor, Entry]
    others: dict[object, object]


class Snapshots:
    """The masters in the state dicts that an optimizer has given since it last stepped or loaded."""

    def __init__(self) -> None:
        self._given = WeakIdKeyDictionary()

    def note(self, masters: list[Tensor], groups: object) -> None:
        for master in masters:
            if not shard_of(master).is_inference():
                self._given[master] = shard_of(master)._version, groups

    def was_passed_over(self, master: Tensor, groups: object) -> bool:
        """torch.distributed.checkpoint rebuilds its target's lists. A snapshot that comes back whole is a rollback."""
        if master not in self._given:
            return False
        version, given_groups = self._given[master]
        return groups is not given_groups and shard_of(master)._version == version


def mark(group: dict[str, Any]) -> None:
    group.update({name: int(group[name]) for name in MARKS})


def read(state_dict: dict[str, Any], groups: list[dict[str, Any]], snapshots: Snapshots) -> Saved:
    if (version := state_dict.get("version", VERSION)) != VERSION:
        raise ValueError(f"state_dict has version {version}, and only version {VERSION} can be read")
    if "state" not in state_dict or "param_groups" not in state_dict:
        raise ValueError("state_dict needs both 'state' and 'param_groups'")
    sizes = [len(group["params"]) for group in groups]
    if (saved_sizes := [len(group.get("params", ())) for group in state_dict["param_groups"]]) != sizes:
        raise ValueError(f"state_dict has groups of {saved_sizes} parameters, and this optimizer has {sizes}")

    entries, rest, is_ours = {}, dict(state_dict["state"]), "version" in state_dict
    for group, saved_group in zip(groups, state_dict["param_groups"], strict=True):
        if missing := [name for name in (*checks.SCALARS, "betas") if name not in saved_group]:
            raise ValueError(f"state_dict has a group without {missing[0]}")
        checks.require_settings(saved_group)
        for param, index in zip(group["params"], saved_group["params"], strict=True):
            # torch.distributed.checkpoint puts what is no tensor under the index as text.
            if entry := {**(rest.pop(index, None) or {}), **(rest.pop(str(index), None) or {})}:
                if any(isinstance(saved_group.get(name), bool) for name in MARKS):
                    entry.pop("master", None)
                entries[param] = _checked(entry, param, index)

    stepped = {param: entry for param, entry in entries.items() if entry.get("step", 0) > 0}
    if is_ours and len({"master" in entry for entry in stepped.values()}) > 1:
        raise ValueError("state_dict has a master for only some of its parameters")
    is_blank = all(entry["step"] == 1 and _has_learned_nothing(entry, param) for param, entry in stepped.items())
    for param, entry in entries.items():
        if is_blank or param not in stepped or _is_left_over(entry, param, state_dict, snapshots):
            entry.pop("master", None)
        if entry.get("step") == 0 and _has_learned_nothing(entry, param):
            entries[param] = others(entry)
    return Saved({param: entry for param, entry in entries.items() if entry}, rest)


def _checked(entry: Entry, param: Tensor, index: object) -> Entry:
    if entry.keys().isdisjoint(OWN_KEYS):
        return entry
    for name in (*moment_names(entry), *entry.keys() & {"master"}):
        what, value = f"state_dict's {name} of parameter {index}", entry.get(name)
        require_fit(what, value, param)
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
            raise ValueError(f"{what} is not a dense tensor with values")
        is_alike = value.is_complex() if param.is_complex() else value.is_floating_point()
        if not is_alike or (name == "master" and value.itemsize < torch.float32.itemsize):
            raise ValueError(f"{what} is {value.dtype}, which cannot be that of a {param.dtype} parameter")
    step = entry.get("step")
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not (isinstance(step, Real) and 0 <= float(step) < math.inf):
        raise ValueError(f"state_dict has no step count for parameter {index}")
    return {**entry, "step": step}


def _is_left_over(entry: Entry, param: Tensor, state_dict: dict[str, Any], snapshots: Snapshots) -> bool:
    """Whether a partial load has passed over a master that would change the weight.

    The folder need have neither our marks nor any moments, but torch counts the writes to each tensor.
    """
    if "master" not in entry:
        return False
    master, *moments = shards = [shard_of(entry[name]) for name in ("master", *MOMENTS)]
    are_moments_newer = not any(map(Tensor.is_inference, shards)) and all(master._version < m._version for m in moments)
    if not (are_moments_newer or snapshots.was_passed_over(entry["master"], state_dict["param_groups"])):
        return False
    return not torch.equal(shard_for(param, entry["master"]).to(param.device, param.dtype), shard_of(param))


def _has_learned_nothing(entry: Entry, param: Tensor) -> bool:
    """True also after the step on zero gradients by which torch.distributed.checkpoint allocates state."""
    if any(shard_of(entry[name]).any() for name in moment_names(entry)):
        return False
    master = shard_of(entry["master"]) if "master" in entry else None
    return master is None or torch.equal(master.to(param.dtype).to(master.dtype), master)
