"""The models that give operators their values."""

from collections.abc import Callable
from typing import Any, TypeVar

Model = Callable[..., Any]
ModelT = TypeVar("ModelT", bound=Model)

built_in: dict[str, Model] = {}
registered: dict[str, Model] = {}


def register_model(name: str, fn: Model) -> None:
    """Gives an operator its values in this process, in place of any earlier model.

    `name` is the operator's, such as "npu_fast_gelu", and covers all its overloads. `fn` gets the operator's arguments,
    with CPU tensors on the device's memory, and without the trailing and keyword arguments that equal their defaults.
    It changes in place what the operator changes, and returns what the operator returns. Results are cast to the dtypes
    that torch_npu allocated, and a result of None stays unwritten.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string such as 'npu_fast_gelu', not {type(name).__name__}")
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    registered[name.rpartition("::")[2].partition(".")[0]] = fn


def models(*names: str) -> Callable[[ModelT], ModelT]:
    """Marks a function as the built-in model of these operators.

    A built-in model may give, in place of a result, a function that fills the tensor that torch_npu allocated for it.
    """

    def register(fn: ModelT) -> ModelT:
        built_in.update(dict.fromkeys(names, fn))
        return fn

    return register


def find_model(name: str) -> Model | None:
    return registered.get(name) or built_in.get(name)
