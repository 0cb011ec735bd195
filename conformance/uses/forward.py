"""Makes a call in a way of use."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from conformance.run.subject import Subject, copy_with_layout, whole_storage
from conformance.uses.caller import Tensors
from conformance.uses.calls import Call, Record
from conformance.uses.sessions import Way


def leaves_of(subject: Subject, call: Call, way: Way, tensors: Tensors, busy: Collection[int]) -> dict[str, Tensor]:
    """The caller's tensors. Those whose ids are `busy` await a backward pass, so they are shared or left alone."""
    leaves: dict[str, Tensor] = {}
    for name, values in call.inputs.items():
        if values is None:
            continue
        is_weight, is_constant = name in call.weights, name in call.constants
        if name in call.narrowed and (way.autocast == "all" or (way.autocast == "weights" and is_weight)):
            values = whole_storage(values).float().as_strided(values.shape, values.stride(), values.storage_offset())
        device = torch.device("cpu") if name in call.on_host else subject.device
        old = tensors.find(name, values)
        is_busy = id(old) in busy
        kept = way.renewal == "all kept" or (is_weight and (way.renewal == "weights kept" or is_busy))
        if old is not None and kept and old.device == device and _may_stay(call, way, name, old.detach().cpu(), values):
            leaves[name] = old
        else:
            del old
            renewal = "new" if is_busy else "copy_" if kept else way.renewal
            leaves[name] = tensors.renewed(name, values, device, renewal, is_weight and way.inputs == "parameters")
        if not is_constant and id(leaves[name]) not in busy:
            leaves[name].requires_grad_(name not in way.frozen)
    if way.inputs == "tied":
        first: dict[object, Tensor] = {}
        for name in (name for name in leaves if name not in call.constants):
            leaves[name] = first.setdefault((leaves[name].shape, leaves[name].dtype), leaves[name])
    return leaves


def _may_stay(call: Call, way: Way, name: str, old: Tensor, new: Tensor) -> bool:
    if name in call.constants:
        return torch.equal(old, new)
    # Whether an operator narrows its fp32 inputs must not matter.
    return not (way.autocast and name in call.narrowed) or torch.equal(old, old.to(call.upstream.dtype).to(old.dtype))


def arguments_of(leaves: Mapping[str, Tensor], way: Way) -> dict[str, Tensor]:
    def argument(leaf: Tensor) -> Tensor:
        if way.mode == "inference tensors":
            with torch.inference_mode():
                return leaf.clone()
        if leaf.requires_grad and way.inputs in ("computed", "views"):
            return leaf.clone() if way.inputs == "computed" else leaf.view_as(leaf)
        return leaf

    return {name: argument(leaf) for name, leaf in leaves.items()}


def run_forward(record: Record, arguments: Mapping[str, Tensor]) -> Tensor:
    call, way = record.call, record.step.way
    # As for a module, a checkpoint is given the activations, and the function finds its weights.
    passed = [name for name in arguments if name not in call.weights and name not in call.on_host]

    def function(_: Tensor | None, *activations: Tensor) -> Tensor:
        return call.function(**{**call.inputs, **arguments, **dict(zip(passed, activations, strict=True))})

    activations = [arguments[name] for name in passed]
    with way.grad_mode(), record.autocast(), _hooks(record.subject, way.inside):
        if way.mode != "grad" or way.inside not in ("checkpoint", "reentrant"):
            return function(None, *activations)
        # A reentrant checkpoint goes backward only if one of its own arguments needs a gradient.
        trains = any(tensor.requires_grad for tensor in arguments.values())
        anchor = torch.zeros((), device=record.subject.device, requires_grad=trains)
        reentrant = trains and way.inside == "reentrant"
        output: Tensor = checkpoint(
            function, anchor, *activations, use_reentrant=reentrant, preserve_rng_state=call.random
        )
        return output


def _hooks(subject: Subject, inside: str | None) -> AbstractContextManager[Any]:
    copies: dict[str | None, Callable[[Tensor], Tensor]] = {
        "copying hooks": lambda tensor: copy_with_layout(tensor, tensor.device),
        # As offloading into pinned buffers does.
        "compacting hooks": lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format),
    }
    if inside in copies:
        return saved_tensors_hooks(copies[inside], copies[inside])
    if inside == "compression" and subject.is_ours:
        return subject.impl.compress_activations()  # type: ignore[no-any-return]
    return save_on_cpu() if inside == "save_on_cpu" else nullcontext()
