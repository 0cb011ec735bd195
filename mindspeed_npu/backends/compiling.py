"""How the CPU kernels are compiled: by numba, at first use, and once for all the processes of a machine."""

import os
import tempfile
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from filelock import FileLock
from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

_WAIT_SECONDS = 600
_compiling = threading.local()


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
        if getattr(_compiling, "now", False):  # a kernel that another one calls
            return load_or_compile(signature)
        with FileLock(os.path.join(tempfile.gettempdir(), f"mindspeed-kernels-{os.getuid()}.lock"), _WAIT_SECONDS):
            _compiling.now = True
            try:
                return load_or_compile(signature)
            finally:
                _compiling.now = False

    kernel.compile = in_turn
    return cast(Function, kernel)
