"""Watches the calls that matter to the emulator and do not pass through torch's dispatcher."""

import atexit
import multiprocessing.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch
import torch_npu

from conformance.emulator import chips
from conformance.emulator.cann import runtime
from conformance.emulator.device import counters, memory
from conformance.emulator.dispatch.interception import note_fresh, note_wait
from conformance.emulator.dispatch.operators import host_only
from conformance.emulator.hccl.work import complete_all
from conformance.emulator.startup.settings import apply_settings


def install() -> None:
    _surround(torch_npu._C, "_npu_init", _starting)
    _surround(torch_npu._C, "_npu_resetPeakMemoryStats", _keeping_peak)
    _surround(torch._C, "_accelerator_resetPeakStats", _keeping_peak)
    _surround(torch_npu._C, "_npu_synchronize", _finishing_collectives)
    _surround(torch._C, "_accelerator_synchronizeDevice", _finishing_collectives)
    for kind in (torch_npu.npu.Event, torch_npu.npu.Stream):
        _surround(kind, "query", _polling)
        _surround(kind, "synchronize", _waiting)
    _surround(torch.UntypedStorage, "resize_", _reallocating)


def _surround(owner: Any, name: str, context: Callable[..., AbstractContextManager[None]]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        with context(*args):
            return original(*args, **kwargs)

    setattr(owner, name, surrounded)


@contextmanager
def _starting() -> Iterator[None]:
    apply_settings()
    chips.settle()
    yield
    # A child of multiprocessing runs its finalizers but not atexit. A finalizer runs only once.
    atexit.register(multiprocessing.util.Finalize(None, counters.leave_totals, exitpriority=0))


@contextmanager
def _keeping_peak(*_: Any) -> Iterator[None]:
    counters.keep_peak()
    yield


@contextmanager
def _finishing_collectives(*_: Any) -> Iterator[None]:
    complete_all()
    note_wait("synchronize")
    yield


@contextmanager
def _waiting(*_: Any) -> Iterator[None]:
    note_wait("synchronize")
    yield


@contextmanager
def _polling(*_: Any) -> Iterator[None]:
    runtime.library.emulator_polling(1)
    try:
        yield
    finally:
        runtime.library.emulator_polling(0)


@contextmanager
def _reallocating(storage: torch.UntypedStorage, *_: Any) -> Iterator[None]:
    kept = storage.nbytes()
    yield
    if storage.device.type == "npu":
        with host_only():
            memory.block_of(storage)  # Ends the old block.
            note_fresh(storage, kept)
