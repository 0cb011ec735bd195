"""Keeps optimizer state that was stored by position from loading under another order of the parameters.

Fused norms and grouped experts change that order and keep the total size, so Megatron would notice nothing. Their
checkpoints get a mark, and are sealed: an entry that Megatron cannot do without moves into the mark. Version 1 had
no seal. State without a mark is another implementation's, and its masters must round to the model's weights.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from mindspeed_npu.megatron import versions
from mindspeed_npu.megatron.flags import spell
from mindspeed_npu.megatron.optimizer.foreign.orders import rounds_to
from mindspeed_npu.megatron.protocols.optimizers import Optimizer, is_distributed

# Weights, each with what the checkpoint holds in the place of its master.
Pairs = Iterable[tuple[Tensor, Tensor]]

KEY, _VERSION = "mindspeed_npu_parameter_order", 2
_ADVICE = "To switch, save with sharded_state_dict, and for the distributed optimizer in a form that reshards TP"


def check(optimizer: Optimizer, saved: dict[Any, Any], pairs: Pairs) -> None:
    """Raises unless the mark in `saved`, or else `pairs`, shows this optimizer's order. Sends nothing."""
    own, mark = _flags_of(optimizer), saved.get(KEY)
    if mark is not None:
        if mark["version"] not in range(1, _VERSION + 1):
            raise ValueError(f"{KEY} has version {mark['version']}, and this release reads up to {_VERSION}")
        if mark["flags"] != own:
            raise ValueError(
                f"the optimizer's state is stored by position, in the parameter order of {_spelled(mark['flags'])}, "
                f"and this model has that of {_spelled(own)}. {_ADVICE}"
            )
    elif not (optimizer.config.bf16 or optimizer.config.fp16):
        if own:
            raise ValueError(
                f"the optimizer's state is stored by position, and was not saved with {_spelled(own)}. {_ADVICE}"
            )
        if not is_distributed(optimizer) and any(getattr(p, "was_fused", False) for p in optimizer.get_parameters()):
            raise ValueError(f"the optimizer's state is stored by position, and needs {spell('fused_norm_linear')}")
    elif own and not all(rounds_to(master, weight) for weight, master in pairs):
        raise ValueError(
            f"the optimizer's state is stored by position, and its masters are not this model's weights: either it "
            f"has another parameter order than {_spelled(own)}, or the model was not loaded first. {_ADVICE}"
        )


def mark_of(optimizer: Optimizer) -> dict[str, Any]:
    flags = _flags_of(optimizer)
    return {KEY: {"version": _VERSION, "flags": flags}} if flags else {}


def seal(inner: dict[str, Any]) -> None:
    """For a marked state of the inner optimizer. Every rank of stock Megatron then fails at once, with a KeyError."""
    if KEY in inner:
        inner[KEY] = {**inner[KEY], "param_groups": inner.pop("param_groups")}


def seal_gathered(state: dict[Any, Any]) -> None:
    """For a marked gathered state. Megatron compares each buffer's size with its own, and prints what it found."""
    if KEY in state:
        for saved in _buffers(state):
            if "numel_unpadded" in saved:
                saved["numel_unpadded"] = f"{saved['numel_unpadded']} in the order of {_spelled(state[KEY]['flags'])}"


def opened(inner: dict[str, Any]) -> dict[str, Any]:
    mark = dict(inner.get(KEY, {}))
    return {**inner, "param_groups": mark.pop("param_groups"), KEY: mark} if "param_groups" in mark else inner


def opened_gathered(state: dict[Any, Any]) -> dict[Any, Any]:
    state = {
        k: {dtypes: dict(each) for dtypes, each in v.items()} if isinstance(k, int) else v for k, v in state.items()
    }
    for saved in _buffers(state):
        if isinstance(size := saved.get("numel_unpadded"), str):
            saved["numel_unpadded"] = int(size.partition(" ")[0])
    return state


def _buffers(state: dict[Any, Any]) -> list[dict[str, Any]]:
    return [saved for key, by_dtypes in state.items() if isinstance(key, int) for saved in by_dtypes.values()]


def _flags_of(optimizer: Optimizer) -> list[str]:
    """A module that moves its parameters from stock's place names its flag in their `reordered_by`."""
    # FSDP stores its state by name.
    if optimizer.is_stub_optimizer or versions.uses_fsdp(optimizer):
        return []
    if is_distributed(optimizer):
        params = [param for chunk in optimizer.model_chunks for param in chunk.parameters()]
    else:
        halved = [param for group in getattr(optimizer, "float16_groups", ()) for param in group]
        params = [*optimizer.get_parameters(), *halved]
    return sorted({param.reordered_by for param in params if param.requires_grad and hasattr(param, "reordered_by")})


def _spelled(flags: list[str]) -> str:
    return " with ".join(map(spell, flags)) or "stock Megatron"
