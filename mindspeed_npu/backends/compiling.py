"""How the CPU kernels are compiled: by numba, at first use, and once for all the processes of a machine."""

import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

from filelock import BaseFileLock, FileLock
from numba import __version__ as numba_version
from numba import config, njit
from numba.core.caching import IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

Function = TypeVar("Function", bound=Callable[..., Any])

_BACKENDS = Path(__file__).parent
_WAIT_SECONDS = 600
_logger = logging.getLogger("mindspeed_npu")


def compiled(function: Function) -> Function:
    """Compiles to code that releases the GIL, and that divides by zero as IEEE 754 says instead of raising."""
    kernel = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    if _enable_caching(kernel):
        # numba would notice a change only to the kernel's own file, and not to what it inlines from others.
        folder = Path(function.__code__.co_filename).parent
        store = kernel._cache
        family = [parent for parent in folder.parents if _BACKENDS in parent.parents]
        source = b"".join(map(_digest, (folder, *family, _BACKENDS)))
        store._cache_file = _Entries(store.cache_path, store._impl.filename_base, source)
    load_or_compile = kernel.compile

    # Ranks start together. Without the lock each would compile the same code.
    def in_turn(signature: Any) -> Any:
        # numba's own lock comes first: it holds that one when it asks for a kernel that another kernel calls.
        with global_compiler_lock, _lock_of(function.__module__):
            return load_or_compile(signature)

    kernel.compile = in_turn
    return cast(Function, kernel)


class _Entries:
    """One kernel's cached code, in files of its own for each signature, CPU and source.

    numba would number them in one index. Two machines that share the folder could then take the same number, and
    each later run of one would load the other's code, made for another dtype or CPU.
    """

    def __init__(self, folder: str, name: str, source: bytes) -> None:
        self._folder, self._name, self._source = folder, name, source

    def load(self, key: object) -> object:
        try:
            return self._files(key).load(key)
        except (OSError, EOFError, UnpicklingError):
            return None

    def save(self, key: object, code: object) -> None:
        try:
            files = self._files(key)
            files.flush()  # `save` would read the index, which may be what was damaged
            files.save(key, code)
        except OSError as error:
            _warn_unsaved(self._folder, error.strerror)

    def _files(self, key: object) -> Any:
        label = hashlib.sha256(repr((key, self._source, numba_version)).encode()).hexdigest()[:16]
        return IndexDataCacheFile(self._folder, f"{self._name}.{label}", self._source)


@cache
def _warn_unsaved(folder: str, reason: str | None) -> None:
    _logger.warning("Compiled CPU kernels cannot be kept in %s (%s): set NUMBA_CACHE_DIR to another", folder, reason)


@cache
def target_has(feature: str) -> bool:
    """Whether kernels are compiled for a CPU with this feature, by LLVM's name. `NUMBA_CPU_FEATURES` overrides it."""
    _triple, _name, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


def _enable_caching(kernel: Any) -> bool:
    """numba tries `NUMBA_CACHE_DIR`, the package's folder and the user's cache. In a container all may be read-only."""
    with suppress(RuntimeError):
        kernel.enable_caching()
        return True
    if (folder := _private_folder()) is None:
        return False
    before, config.CACHE_DIR = config.CACHE_DIR, folder
    try:
        kernel.enable_caching()
    finally:
        config.CACHE_DIR = before
    return True


@cache
def _private_folder() -> str | None:
    """The cache holds code, so it is not kept where another user could have written."""
    path = os.path.join(tempfile.gettempdir(), f"mindspeed_npu-kernels-{os.getuid()}")
    with suppress(OSError):
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.lstat(path)
        if (status.st_uid, stat.S_IMODE(status.st_mode)) == (os.getuid(), 0o700):
            return path
    _logger.warning("Every process will compile its CPU kernels afresh: set NUMBA_CACHE_DIR to a writable folder")
    return None


@cache
def _digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).digest()


def _lock_of(module: str) -> BaseFileLock:
    """One for each module, so that different features compile side by side."""
    path = os.path.join(tempfile.gettempdir(), f"{module}-{os.getuid()}.lock")
    return FileLock(path, _WAIT_SECONDS, is_singleton=True)  # a singleton can be entered again
