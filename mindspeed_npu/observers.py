"""Lets a tool see the live calls of the optimized operators. docs/verifying/watch.md lists them, with their arguments.

While nobody observes, a call pays for one more Python frame.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")
Observer = Callable[["Call"], object]

# Replaced and never changed, since backward and the codec read it on threads of their own.
_registrations: tuple["Registration", ...] = ()
_FOLLOWERS = "mindspeed_npu.followers"
_OPERANDS = {
    "forward": ("x", "weight", "bias"),
    "dgrad": ("grad", "weight"),
    "wgrad": ("x", "grad"),
    "accumulate_wgrad": ("x", "grad", "main_grad"),
}


class Call:
    """A call that is about to run. Its arguments are the live objects: an observer must not change or keep them."""

    def __init__(self, operator: str, arguments: Mapping[str, Any]) -> None:
        self.operator, self.arguments = operator, arguments
        self._callbacks: list[Callable[[Any], object]] = []
        self._followers: list[Observer] = []

    def after(self, callback: Callable[[Any], object]) -> None:
        """Has `callback(result)` called if the call returns."""
        self._callbacks.append(callback)

    def follow(self, observer: Observer) -> None:
        """Shows `observer` the stages of this call, those of its backward too. They may change between releases."""
        self._followers.append(observer)


class Registration:
    """Ends with `remove()`, or with its `with` block."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer

    def remove(self) -> None:
        global _registrations
        _registrations = tuple(other for other in _registrations if other is not self)

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def observe(observer: Observer) -> Registration:
    """Calls `observer(call)` before each call of an optimized operator, on whichever thread makes it."""
    global _registrations
    if not callable(observer):
        raise TypeError(f"observer must be callable, not {type(observer).__name__}")
    registration = Registration(observer)
    _registrations = (*_registrations, registration)
    return registration


def is_observed() -> bool:
    return bool(_registrations)


def announce(operator: str, arguments: Mapping[str, Any], observers: Sequence[Observer] | None = None) -> Call:
    """Shows a call to `observers`, by default to all. Whoever makes the call hands its result to `conclude`."""
    call = Call(operator, arguments)
    for observer in [each.observer for each in _registrations] if observers is None else observers:
        observer(call)
    return call


def conclude(call: Call, result: R) -> R:
    callbacks, call._callbacks = call._callbacks, []
    for callback in callbacks:
        callback(result)
    return result


def observed(operator: str, like: Callable[..., Any] | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes a function an operator. Its arguments take their names from `like`, or else from the function."""
    return lambda function: _announcing(operator, function, _names(like or function), lambda: None)


def backward_stage(name: str, like: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes a kernel a stage of the call whose autograd node runs it. See `follow_backward`."""

    def followers() -> Sequence[Observer]:
        node: Any = torch._C._current_autograd_node()
        return () if node is None else tuple(node.metadata.get(_FOLLOWERS, ()))

    return lambda function: _announcing(name, function, _names(like), followers)


def follow_backward(call: Call, output: torch.Tensor) -> torch.Tensor:
    if call._followers and output.grad_fn is not None:
        output.grad_fn.metadata[_FOLLOWERS] = call._followers  # type: ignore[index]
    return output


def with_stages(call: Call, prefix: str, matmuls: R) -> R:
    """`matmuls`, with each of its products a stage of `call` if that is followed."""
    return _Stages(prefix, matmuls, call._followers) if call._followers else matmuls  # type: ignore[return-value]


class _Stages:
    def __init__(self, prefix: str, matmuls: object, followers: Sequence[Observer]) -> None:
        self._matmuls = matmuls
        for name, operands in _OPERANDS.items():
            setattr(self, name, _announcing(f"{prefix}.{name}", getattr(matmuls, name), operands, lambda: followers))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matmuls, name)


def _names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _announcing(
    operator: str, function: Callable[P, R], names: Sequence[str], audience: Callable[[], Sequence[Observer] | None]
) -> Callable[P, R]:
    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _registrations:
            return function(*args, **kwargs)
        call = announce(operator, dict(zip(names, args, strict=False), **kwargs), audience())
        return conclude(call, function(*args, **kwargs))

    return run
