"""Recompute changes no value, so its formula is to call the function and keep what it returns."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

R = TypeVar("R")


class CheckpointWithoutOutput:
    """Serves one call of one function, and frees nothing."""

    def __init__(self) -> None:
        self._used = False

    def checkpoint(self, function: Callable[..., R], *args: Any) -> R:
        """Returns `function(*args)`."""
        if self._used:
            raise RuntimeError("a CheckpointWithoutOutput serves one call of checkpoint(); make a new one")
        self._used = True
        return function(*args)

    def discard_output_and_register_recompute(self, hook_tensor: Tensor) -> None:
        """`hook_tensor` is the result of whatever consumed the output."""
        if not isinstance(hook_tensor, Tensor):
            raise TypeError(f"hook_tensor must be a tensor, not {type(hook_tensor).__name__}")

    def discard_output(self) -> None:
        """Keeps the output."""

    def recompute(self, grad: Tensor | None = None) -> None:
        """Has nothing to refill."""
