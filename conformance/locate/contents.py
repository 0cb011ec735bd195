"""The tensors among a call's arguments and results, each with a suffix that does not depend on how it was passed."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor
from torch.nn import Module

_DEEPEST = 3


def tensors(value: object, suffix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """A tuple's first has no suffix, since one implementation returns `y` where another returns `(y, None)`."""
    if isinstance(value, Tensor):
        yield suffix, value
    elif depth < _DEEPEST:
        if isinstance(value, tuple | list):
            for index, each in enumerate(value):
                yield from tensors(each, f"{suffix}[{index}]" if index or depth else suffix, depth + 1)
        elif isinstance(value, Mapping):
            for key, each in value.items():
                yield from tensors(each, f"{suffix}.{key}", depth + 1)
        elif dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                yield from tensors(getattr(value, field.name, None), f"{suffix}.{field.name}", depth + 1)


def argument_names(module: Module) -> list[str]:
    if not inspect.ismethod(module.forward) and not inspect.isfunction(module.forward):
        return []
    parameters = inspect.signature(module.forward).parameters.values()
    return [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]


def arguments(names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]) -> list[tuple[str, Tensor]]:
    """The first has no suffix, by position or by keyword, and the others have their names."""
    found: list[tuple[str, Tensor]] = []
    for index, value in enumerate(args):
        found += tensors(value, "" if not index else f" {names[index] if index < len(names) else index}")
    for name, value in kwargs.items():
        found += tensors(value, "" if names and name == names[0] else f" {name}")
    # Structures come first, since they may say how the other tensors are laid out.
    return sorted(found, key=lambda each: "." not in each[0])
