"""Picks a kernel's backend from its arguments, before the call: nothing falls back on an exception."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from mindspeed_npu.backends.triton_switch import uses_triton

P = ParamSpec("P")
R = TypeVar("R")

_BACKEND_OF_DEVICE = {"cpu": "cpu", "npu": "ascend"}
_logger = logging.getLogger("mindspeed_npu")


class KernelUse(NamedTuple):
    """How a call was served. `reason` says why the device's own kernel did not take it, if it has one."""

    kernel: str
    backend: str
    reason: str | None = None


_usage: Counter[KernelUse] = Counter()
_usage_lock = threading.Lock()
_objections: dict[Callable[..., Any], Callable[..., str | None]] = {}
# Not thread-local: backward and the codec run on other threads.
_portable_only = False


def kernel_usage() -> Counter[KernelUse]:
    """Counts this process's kernel calls. Subtract an earlier count to see what ran in between."""
    with _usage_lock:
        return _usage.copy()


@contextmanager
def portable_only() -> Iterator[None]:
    """Runs the portable kernels on every device, to test them or to rule the others out."""
    global _portable_only
    before, _portable_only = _portable_only, True
    try:
        yield
    finally:
        _portable_only = before


def unless(objection: Callable[..., str | None]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Leaves a call to the portable kernel when `objection`, given the same arguments, returns a reason.

    Reasons are counted, so they name the limit and not the offending size.
    """

    def register(kernel: Callable[P, R]) -> Callable[P, R]:
        _objections[kernel] = objection
        return kernel

    return register


@cache
def _backend(family: str, device_type: str) -> str | None:
    has_triton = find_spec(f"{family}.triton") and uses_triton(device_type)
    return "triton" if has_triton else _BACKEND_OF_DEVICE.get(device_type)


@cache
def _device_kernel(family: str, backend: str, name: str) -> Callable[..., Any] | None:
    # Imported at first use: numba is slow to load, and torch_npu exists only on some machines.
    module = f"{family}.{backend}"
    return getattr(import_module(module), name, None) if find_spec(module) else None


def _record(use: KernelUse) -> None:
    with _usage_lock:
        first = use not in _usage
        _usage[use] += 1
    if first and use.reason:
        _logger.info("%s runs the portable kernel: %s", use.kernel, use.reason)


class Kernel(Generic[P, R]):
    """One operation of the interface. Its first positional argument that has a device decides."""

    def __init__(self, portable: Callable[P, R]) -> None:
        self._portable = portable
        self._family = portable.__module__.rpartition(".")[0]
        self.name = f"{self._family.rpartition('.')[2]}.{portable.__name__}"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        kernel, use = self._choose(*args, **kwargs)
        _record(use)
        return kernel(*args, **kwargs)

    def _choose(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Callable[P, R], KernelUse]:
        device = next(arg.device for arg in args if hasattr(arg, "device"))
        backend = None if _portable_only else _backend(self._family, device.type)
        if backend is None or (kernel := _device_kernel(self._family, backend, self._portable.__name__)) is None:
            return self._portable, KernelUse(self.name, "portable")
        if kernel in _objections and (reason := _objections[kernel](*args, **kwargs)):
            return self._portable, KernelUse(self.name, "portable", reason)
        return kernel, KernelUse(self.name, backend)
