"""Plays a session on a pair of functions that put a tensor away and give its bits back."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.compare import Mismatch, assert_identical
from conformance.run.subject import Subject, whole_storage
from conformance.uses.caller import Results, Tensors, during, share_memory, undisturbed
from conformance.uses.forward import arguments_of
from conformance.uses.sessions import WRITES, Options, Session, Way


@dataclass(frozen=True)
class RoundTrip:
    """`make(seed, **options)` gives a tensor on the host, and `restore(*store(tensor))` its bits."""

    make: Callable[..., Tensor]
    store: Callable[[Tensor], tuple[Any, ...]]
    restore: Callable[..., Tensor]
    # Judges what was stored, given the tensor.
    check: Callable[..., None] = lambda *_: None


def play_round_trips(subject: Subject, trip: RoundTrip, options: Options, session: Session) -> None:
    """Storing takes the place of forward, and restoring that of backward."""
    tensors, results, device = Tensors(), Results(), subject.device
    waiting: list[tuple[str, Tensor, tuple[Any, ...]]] = []
    # The parts of earlier calls, which a caller may fill with those of a later one.
    buffers = Tensors()

    def restore(label: str, expected: Tensor, stored: tuple[Any, ...], way: Way) -> None:
        if way.renewal in WRITES and all(isinstance(part, Tensor) for part in stored):
            stored = tuple(
                buffers.renewed(str(n), part.cpu(), part.device, way.renewal) for n, part in enumerate(stored)
            )
        parts = {f"part {index}": part for index, part in enumerate(stored) if isinstance(part, Tensor)}
        for _ in range(1 + ("twice" in way.backward)):
            with during(f"restoring {label}"), undisturbed(parts, device), way.grad_mode(), _autocast(device, way):
                restored = trip.restore(*stored)
            _assert_data(f"the tensor of {label}, restored", restored, way, *parts.values())
            assert_identical(f"the tensor of {label}, restored", results.take(label, restored), expected)
            if way.overwrites:
                results.overwrite(restored)

    for number, step in enumerate(session, 1):
        way, label, values = step.way, f"call {number}", trip.make(step.seed, **step.chosen(options))
        leaf = tensors.find("tensor", values) if "kept" in way.renewal else None
        if leaf is None:
            leaf = tensors.renewed("tensor", values, device, way.renewal, way.inputs == "parameters")
        (tensor,) = arguments_of({"tensor": leaf.requires_grad_(not way.frozen)}, way).values()
        expected = tensor.detach().to("cpu", copy=True)
        with during(label), undisturbed({"the tensor": tensor}, device), way.grad_mode(), _autocast(device, way):
            stored = trip.store(tensor)
        trip.check(expected, *stored)
        for part in (part for part in stored if isinstance(part, Tensor)):
            _assert_data(f"a result of {label}", part, way, tensor)
            results.take(f"a result of {label}", part)
        if way.meddles:
            with torch.inference_mode(tensor.is_inference()):
                whole_storage(tensor).fill_(1)
        waiting.append((label, expected, stored))
        # What was restored stays, so that it is restored again under later ways.
        for each in {"wait": [], "drop": [], "oldest": waiting[:1], "newest first": waiting[::-1]}.get(
            way.then, waiting[-2:]
        ):
            restore(*each, way)
        if way.then == "drop":
            waiting.pop()
    for each in waiting:
        restore(*each, Way())
    results.release_all()


def _autocast(device: torch.device, way: Way) -> Any:
    return torch.autocast(device.type, torch.bfloat16) if way.autocast else nullcontext()


def _assert_data(label: str, result: Tensor, way: Way, *sources: Tensor) -> None:
    if result.requires_grad:
        raise Mismatch(f"{label} needs a gradient, but is only data")
    if result.is_inference() and "inference" not in way.mode:
        raise Mismatch(f"{label} is an inference tensor")
    if any(share_memory(result, source) for source in sources):
        raise Mismatch(f"{label} shares its memory with an argument")
