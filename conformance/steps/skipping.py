"""Wraps the methods that can skip a step, since torch's optimizer hooks then never run.

They are `step` of torch's loss scalers and of Megatron's optimizers, subclasses included.
"""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Protocol

from torch.amp.grad_scaler import GradScaler

from mindspeed_npu.autograd.eager import eager

Method = Callable[..., Any]
# `functools.wraps` copies it, so it is still found under another wrapper.
_MARK = "tells_of_steps"


class Follower(Protocol):
    scaler: GradScaler | None

    def enter(self, optimizer: object, scaled: bool) -> None: ...
    def leave(self, result: object) -> None: ...


_followers: list[Follower] = []
_originals: dict[tuple[type, str], tuple[Method, Method]] = {}


def follow(follower: Follower) -> None:
    _followers.append(follower)
    wrap_new_classes()


def unfollow(follower: Follower) -> None:
    """A wrapper that someone has wrapped in turn stays, and does nothing."""
    _followers.remove(follower)
    while _originals and not _followers:
        (kind, name), (original, wrapper) = _originals.popitem()
        if vars(kind).get(name) is wrapper:
            setattr(kind, name, original)


def wrap_new_classes() -> None:
    """Megatron may be imported, and patched, at any time before its first step."""
    for kind in _family(GradScaler):
        _wrap(kind, "scale", _scaling)
        _wrap(kind, "step", _stepping)
    if base := getattr(sys.modules.get("megatron.core.optimizer.optimizer"), "MegatronOptimizer", None):
        for kind in _family(base):
            _wrap(kind, "step", _stepping)


def has_loss_scaler(optimizer: object) -> bool:
    """For Megatron's optimizers."""
    members = getattr(optimizer, "chained_optimizers", [optimizer])
    return any(getattr(member, "grad_scaler", None) is not None for member in members)


def _family(kind: type[object]) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _wrap(kind: type, name: str, wrapping: Callable[[Method], Method]) -> None:
    original = vars(kind).get(name)
    if original is not None and not hasattr(original, _MARK):
        wrapper = wraps(original)(eager(wrapping(original)))
        setattr(wrapper, _MARK, True)
        setattr(kind, name, wrapper)
        _originals[kind, name] = original, wrapper


def _scaling(scale: Method) -> Method:
    def run(self: GradScaler, *args: object, **kwargs: object) -> object:
        for follower in _followers if self.is_enabled() else ():
            follower.scaler = self
        return scale(self, *args, **kwargs)

    return run


def _stepping(step: Method) -> Method:
    def run(self: object, *args: object, **kwargs: object) -> object:
        if isinstance(self, GradScaler):
            optimizer, scaled = args[0] if args else kwargs.get("optimizer"), self.is_enabled()
        else:
            optimizer, scaled = self, has_loss_scaler(self)
        followers, result = tuple(_followers), None
        for follower in followers:
            follower.enter(optimizer, scaled)
        try:
            result = step(self, *args, **kwargs)
        finally:
            for follower in followers:
                follower.leave(result)
        return result

    return run
