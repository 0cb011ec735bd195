"""Brings saved parameter groups, and a non-distributed optimizer's state, into this optimizer's order."""

from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.megatron.optimizer.foreign import halves
from mindspeed_npu.megatron.optimizer.foreign.orders import Piece, orders
from mindspeed_npu.megatron.protocols.optimizers import Float16Optimizer

MASTERS = "fp32_from_fp16_params"
Group = dict[str, Any]
Entry = dict[str, Any]

_IDENTITY = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")
# These choose a kernel, and belong to the run that loads.
_EXECUTION = ("foreach", "fused", "capturable", "differentiable")


def _matches(own: list[Group], saved: list[Group]) -> list[int]:
    """Each group's index among the saved. 0.12 goes by position, which depends on the stage and the layer's spec."""
    own_keys, keys = ([tuple(map(group.get, _IDENTITY)) for group in groups] for groups in (own, saved))
    if all(own_keys.count(key) == keys.count(key) == 1 for key in own_keys):
        return [keys.index(key) for key in own_keys]
    return list(range(len(saved)))


def with_settings(inner: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The `saved` state of an inner optimizer, with its groups' settings and its step count where `inner` has them."""
    own, groups = inner.param_groups, saved["param_groups"]
    if "state" in saved and len(own) != len(groups):
        return saved
    settled = [dict(groups[index]) for index in _matches(own, groups)]
    for group, own_group, positional in zip(settled, own, groups, strict=False):
        group.update({name: own_group[name] for name in _EXECUTION if name in own_group and name in group})
        group.update({"params": positional["params"]} if "params" in positional else {})
    # MindSpeed's AdamW, like apex's, counts in the groups, and not always in the empty ones.
    steps = [float(group["step"]) for group in groups if group.get("step") is not None]
    if not (steps and isinstance(inner, torch.optim.Adam)):
        return {**saved, "param_groups": settled}
    if "state" not in saved:
        return {**saved, "param_groups": [{**group, "step": max(steps)} for group in settled]}
    state = dict(saved["state"])
    for group in settled:
        step = float(group.pop("step", max(steps)))
        state |= {i: {"step": torch.tensor(step, device="cpu"), **state[i]} for i in group["params"] if state.get(i)}
    return {**saved, "state": state, "param_groups": settled}


def converted(optimizer: Float16Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """A Float16OptimizerWithFloat16Params's `state_dict`, with plain masters in that optimizer's order."""
    inner, masters = state_dict["optimizer"], state_dict[MASTERS]
    groups, own = inner["param_groups"], optimizer.optimizer.param_groups
    is_plain = [isinstance(master, Tensor) and master.dtype == torch.float32 for master in chain(*masters)]
    if not (len(masters) == len(groups) == len(own) and all(is_plain)):
        return state_dict
    param_of = dict(zip(chain(*optimizer.fp32_from_float16_groups), chain(*optimizer.float16_groups), strict=True))
    params = [[param_of.get(main, main) for main in group["params"]] for group in own]
    for order in dict.fromkeys([tuple(range(len(own))), tuple(_matches(own, groups))]):
        indices, saved = [groups[i]["params"] for i in order], [masters[i] for i in order]
        for pieces in orders(params):
            halved = [[piece for piece in group if piece.param.dtype != torch.float32] for group in pieces]
            if [list(map(len, each)) for each in (pieces, halved)] != [list(map(len, e)) for e in (indices, saved)]:
                continue
            pairs = list(zip(chain(*halved), chain(*saved), strict=True))
            is_split = halves.is_split([(piece.weight, master) for piece, master in pairs])
            if is_split or all(piece.fits(master) for piece, master in pairs):
                entries = [dict(inner["state"].get(index, {})) for index in chain(*indices)]
                parts = _parts(list(chain(*pieces)), entries, list(chain(*saved)), is_split)
                return _assembled(state_dict, params, [groups[i] for i in order], parts)
    if any(map(halves.looks_split, chain(*masters))):
        raise ValueError(halves.UNREADABLE)
    return state_dict


def _parts(
    pieces: list[Piece], entries: list[Entry], masters: list[Tensor], is_split: bool
) -> dict[Tensor, list[tuple[Piece, Entry]]]:
    """Each parameter's pieces, with their state and their plain master."""
    halved = [entry for piece, entry in zip(pieces, entries, strict=True) if piece.param.dtype != torch.float32]
    if is_split:
        masters = list(map(halves.unsplit, masters))
        halves.restore_ties(masters, halved)
    for entry, master in zip(halved, masters, strict=True):
        entry[MASTERS] = master
    parts: dict[Tensor, list[tuple[Piece, Entry]]] = {}
    for piece, entry in zip(pieces, entries, strict=True):
        parts.setdefault(piece.param, []).append((piece, entry))
    return parts


def _assembled(
    state_dict: dict[str, Any],
    params: list[list[Tensor]],
    groups: list[Group],
    parts: dict[Tensor, list[tuple[Piece, Entry]]],
) -> dict[str, Any]:
    entries, numbers = [[dict(_joined(parts[param])) for param in group] for group in params], count()
    masters = [[entry.pop(MASTERS) for entry in group if MASTERS in entry] for group in entries]
    groups = [{**group, "params": [next(numbers) for _ in each]} for group, each in zip(groups, params, strict=True)]
    state = {key: value for key, value in state_dict["optimizer"]["state"].items() if not isinstance(key, int)}
    state |= {index: entry for index, entry in enumerate(chain(*entries)) if entry}
    return {
        **state_dict,
        "optimizer": {**state_dict["optimizer"], "state": state, "param_groups": groups},
        MASTERS: masters,
    }


def _joined(parts: list[tuple[Piece, Entry]]) -> Iterator[tuple[str, Any]]:
    first, first_entry = parts[0]
    for name, value in first_entry.items():
        if name == "step" or not isinstance(value, Tensor) or value.numel() != first.size:
            yield name, value
        elif first.expert is None:
            # MindSpeed's stacked experts have our memory, under another shape.
            yield name, value.reshape(first.param.shape) if hasattr(first.param, "stacked_shape") else value
        else:
            whole = value.new_empty(first.param.shape)
            for piece, entry in parts:
                piece.of(whole).copy_(entry[name])
            yield name, whole
