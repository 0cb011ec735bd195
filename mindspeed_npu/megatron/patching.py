"""Changes to other people's modules and classes that can be undone exactly."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from importlib import import_module
from types import FunctionType
from typing import Any, NamedTuple

from mindspeed_npu.megatron.protocols import Function

LOOP = "megatron.training"
_ABSENT = object()


class Patch(NamedTuple):
    """One row of the table. The change holds while the context that `change` returns is open."""

    target: str
    reason: str
    change: Callable[[], AbstractContextManager[object]]


def assign(owner: str, values: Mapping[str, object], reason: str) -> Patch:
    """Replaces attributes of `owner`, which is "module" or "module:Class"."""
    return _patch(owner, {name: partial(_in_place_of, value) for name, value in values.items()}, reason)


def add(owner: str, values: Mapping[str, object], reason: str) -> Patch:
    """As `assign`, for attributes that `owner` may lack."""
    return _patch(owner, {name: partial(_constant, value) for name, value in values.items()}, reason)


def require(owner: str, names: str, reason: str) -> Patch:
    """Changes nothing. It is for names that a subclass of ours overrides, which would otherwise just go uncalled."""

    def check() -> AbstractContextManager[None]:
        for name in names.split():
            _existing(_resolved(owner), name)
        return nullcontext()

    return Patch(f"{owner}: {', '.join(names.split())}", reason, check)


def wrap(owner: str, names: str, wrapper: Callable[[Function], Function], reason: str) -> Patch:
    """Replaces each function or method in the space-separated `names` by `wrapper(original)`."""
    return _patch(owner, dict.fromkeys(names.split(), partial(_wrapped, wrapper)), reason)


def wrap_in_loop(module: str, name: str, wrapper: Callable[[Function], Function], reason: str) -> Iterator[Patch]:
    """For a function of the training loop, also where its other modules or the script have imported it by name."""
    home = import_module(f"{LOOP}.{module}")
    stock = getattr(home, name, None)
    yield wrap(home.__name__, name, wrapper, reason)
    for owner, other in list(sys.modules.items()):
        if (owner == "__main__" or owner.startswith(LOOP)) and other is not home and vars(other).get(name) is stock:
            # The very same object, so that a later row finds these places too.
            yield _patch(owner, {name: lambda _owner, _name: getattr(home, name)}, reason)


@contextmanager
def instead(owner: object, **values: object) -> Iterator[None]:
    """Replaces attributes of a module for the length of one call into it. For setting up, never for a step."""
    before = {name: _existing(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def with_globals(function: FunctionType, **values: object) -> Function:
    """A copy of `function` that reads `values` in place of these names of its module, which stays as it is."""
    if unread := values.keys() - function.__code__.co_names:
        raise ImportError(f"mindspeed_npu needs {function.__qualname__} to call {', '.join(unread)} itself, unwrapped")
    copy = FunctionType(
        function.__code__, function.__globals__ | values, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _patch(owner: str, makers: Mapping[str, Callable[[object, str], object]], reason: str) -> Patch:
    return Patch(f"{owner}: {', '.join(makers)}", reason, partial(_replaced, owner, makers))


def _constant(value: object, owner: object, name: str) -> object:
    return value


def _in_place_of(value: object, owner: object, name: str) -> object:
    _existing(owner, name)
    return value


def _resolved(owner: str) -> object:
    module, _, name = owner.partition(":")
    return _existing(import_module(module), name) if name else import_module(module)


def _existing(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise ImportError(f"mindspeed_npu needs {owner.__name__}.{name}, which this version lacks")
    return getattr(owner, name)


def _wrapped(wrapper: Callable[[Function], Function], owner: object, name: str) -> object:
    original = _existing(owner, name)
    replacement = wraps(original)(wrapper(original))
    return staticmethod(replacement) if isinstance(vars(owner).get(name), staticmethod) else replacement


@contextmanager
def _replaced(owner_name: str, makers: Mapping[str, Callable[[object, str], object]]) -> Iterator[None]:
    owner = _resolved(owner_name)
    with ExitStack() as undo:
        for name, make in makers.items():
            # vars, not getattr: an inherited attribute is restored by deleting ours.
            before = vars(owner).get(name, _ABSENT)
            setattr(owner, name, make(owner, name))
            undo.callback(partial(delattr, owner, name) if before is _ABSENT else partial(setattr, owner, name, before))
        yield
