"""Changes to other people's modules and classes that can be undone exactly."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from pkgutil import resolve_name
from typing import Any, NamedTuple

_ABSENT = object()


class Patch(NamedTuple):
    """One row of the table. The change holds while the context that `change` returns is open."""

    target: str
    reason: str
    change: Callable[[], AbstractContextManager[Any]]


def assign(owner: str, values: Mapping[str, Any], reason: str) -> Patch:
    """Sets attributes of `owner`, which is "module" or "module:Class"."""
    return _patch(owner, {name: partial(_constant, value) for name, value in values.items()}, reason)


def wrap(owner: str, names: str, wrapper: Callable[[Any], Any], reason: str) -> Patch:
    """Replaces each function or method in the space-separated `names` by `wrapper(original)`."""
    return _patch(owner, dict.fromkeys(names.split(), partial(_wrapped, wrapper)), reason)


def _patch(owner: str, makers: Mapping[str, Callable[[Any, str], Any]], reason: str) -> Patch:
    return Patch(f"{owner}: {', '.join(makers)}", reason, partial(_replaced, owner, makers))


def _constant(value: Any, owner: Any, name: str) -> Any:
    return value


def _wrapped(wrapper: Callable[[Any], Any], owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise ImportError(f"mindspeed_npu needs {owner.__name__}.{name}, which this version lacks")
    original = getattr(owner, name)
    replacement = wraps(original)(wrapper(original))
    return staticmethod(replacement) if isinstance(vars(owner).get(name), staticmethod) else replacement


@contextmanager
def _replaced(owner_name: str, makers: Mapping[str, Callable[[Any, str], Any]]) -> Iterator[None]:
    owner = resolve_name(owner_name if ":" in owner_name else f"{owner_name}:")
    with ExitStack() as undo:
        for name, make in makers.items():
            # vars, not getattr: an inherited attribute is restored by deleting ours.
            before = vars(owner).get(name, _ABSENT)
            setattr(owner, name, make(owner, name))
            undo.callback(partial(delattr, owner, name) if before is _ABSENT else partial(setattr, owner, name, before))
        yield
