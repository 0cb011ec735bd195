"""Keeps `torch.compile` out of functions that it cannot trace: they use compiled kernels and free storages by hand."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`, which as a decorator would load the compiler into every process."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        compiler: Any = torch.compiler  # annotated in some releases of torch only
        chosen: Callable[P, R] = compiler.disable(function) if compiler.is_dynamo_compiling() else function
        return chosen(*args, **kwargs)

    return run
