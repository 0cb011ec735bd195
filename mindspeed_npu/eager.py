"""Keeps `torch.compile` out of functions that it cannot trace: they use compiled kernels and free storages by hand."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`, which as a decorator would load the compiler into every process."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        chosen: Callable[P, R] = function
        if torch.compiler.is_dynamo_compiling():
            chosen = torch.compiler.disable(function)
        return chosen(*args, **kwargs)

    return run
