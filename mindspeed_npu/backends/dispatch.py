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

_BACKEND_OF_DEVICE = {"cpu": "cpu", "npu": "ascend", "cuda": "cuda"}
_logger = logging.getLogger("mindspeed_npu")


class KernelUse(NamedTuple):
    """How a call was served. `reason` says why the device's first choice did not take it, if it has one."""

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
    """Leaves a call to the next backend when `objection`, given the same arguments, returns a reason.

    Reasons are counted, so they name the limit and not the offending size.
    """

    def register(kernel: Callable[P, R]) -> Callable[P, R]:
        _objections[kernel] = objection
        return kernel

    return register


@cache
def _device_kernels(
    family: str, name: str, device_type: str, vendor_first: bool
) -> list[tuple[str, Callable[..., Any]]]:
    """The backends that have this kernel for the device, best first."""
    backends = [_BACKEND_OF_DEVICE[device_type]] if device_type in _BACKEND_OF_DEVICE else []
    if find_spec(f"{family}.triton") and uses_triton(device_type):
        # The CPU gets Triton only in order to test it.
        backends.insert(len(backends) if vendor_first and device_type != "cpu" else 0, "triton")
    # Imported at first use: numba is slow to load, and torch_npu exists only on some machines.
    modules = {
        backend: import_module(f"{family}.{backend}") for backend in backends if find_spec(f"{family}.{backend}")
    }
    return [(backend, getattr(module, name)) for backend, module in modules.items() if hasattr(module, name)]


def _record(use: KernelUse) -> None:
    with _usage_lock:
        first = use not in _usage
        _usage[use] += 1
    if first and use.reason:
        _logger.info("%s runs the %s kernel: %s", use.kernel, use.backend, use.reason)


class Kernel(Generic[P, R]):
    """One operation of the interface. Its first positional argument that has a device decides.

    A call goes to the first that takes it of Triton, the device's own backend and the portable kernel. `vendor_first`
    swaps the first two.
    """

    def __init__(self, portable: Callable[P, R], *, vendor_first: bool = False) -> None:
        self._portable, self._vendor_first = portable, vendor_first
        self._family = portable.__module__.rpartition(".")[0]
        self.name = f"{self._family.rpartition('.')[2]}.{portable.__name__}"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        kernel, use = self._choose(*args, **kwargs)
        _record(use)
        return kernel(*args, **kwargs)

    def backend_for(self, operand: object) -> str:
        """The backend that would serve a call on this operand's device, if its objections look at nothing else."""
        return self._choose(operand)[1].backend  # type: ignore[call-arg, arg-type]

    def _choose(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Callable[P, R], KernelUse]:
        device = next(arg.device for arg in args if hasattr(arg, "device"))
        name, first_reason = self._portable.__name__, None
        choices = [] if _portable_only else _device_kernels(self._family, name, device.type, self._vendor_first)
        for backend, kernel in choices:
            if not (kernel in _objections and (reason := _objections[kernel](*args, **kwargs))):
                return kernel, KernelUse(self.name, backend, first_reason)
            first_reason = first_reason or reason
        return self._portable, KernelUse(self.name, "portable", first_reason)
