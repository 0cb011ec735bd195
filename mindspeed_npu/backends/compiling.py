"""How the CPU kernels are compiled: by numba, at first use, and once for all the processes of a machine."""

import os
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar, cast

from filelock import BaseFileLock, FileLock
from numba import njit
from numba.core.compiler_lock import global_compiler_lock

Function = TypeVar("Function", bound=Callable[..., Any])

_WAIT_SECONDS = 600


def compiled(function: Function) -> Function:
    """Compiles to code that releases the GIL, and that divides by zero as IEEE 754 says instead of raising."""
    return _compile(function, fastmath=False)


def compiled_in_any_order(function: Function) -> Function:
    """As `compiled`, but sums may be reassociated, which lets a reduction use vectors."""
    return _compile(function, fastmath={"reassoc"})


def _compile(function: Function, fastmath: bool | set[str]) -> Function:
    kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath=fastmath)(function)
    load_or_compile = kernel.compile

    # Ranks start together. Without the lock each would compile the same code, and their writes to the index of
    # numba's cache could file one signature's code under another.
    def in_turn(signature: Any) -> Any:
        # numba's own lock comes first: it holds that one when it asks for a kernel that another kernel calls.
        with global_compiler_lock, _lock_of(function.__module__):
            return load_or_compile(signature)

    kernel.compile = in_turn
    return cast(Function, kernel)


def _lock_of(module: str) -> BaseFileLock:
    """One for each module, so that different features compile side by side."""
    path = os.path.join(tempfile.gettempdir(), f"{module}-{os.getuid()}.lock")
    return FileLock(path, _WAIT_SECONDS, is_singleton=True)  # a singleton can be entered again
