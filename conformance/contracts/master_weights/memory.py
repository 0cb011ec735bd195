"""Device memory: from live storages on the CPU, and elsewhere from the allocator, which leaves out swapped memory."""

import gc
from contextlib import contextmanager

import torch

from conformance.meters import NewStorages


class _Storages(NewStorages):
    """Answers as an allocator would."""

    _peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._peak = max(self._peak, sum(s.nbytes() for s in self._produced if s not in self._earlier))
        return result

    def memory_allocated(self):
        return self.live_bytes()

    def max_memory_allocated(self):
        return self._peak

    def reset_peak_memory_stats(self):
        self._peak = 0


class Meter:
    """Bytes above the level at which it was made."""

    def __init__(self, allocator, level):
        self._allocator, self._level = allocator, level

    def held(self):
        gc.collect()
        return self._allocator.memory_allocated() - self._level

    def peak(self):
        """Since it was last asked."""
        peak = self._allocator.max_memory_allocated() - self._level
        self._allocator.reset_peak_memory_stats()
        return peak


@contextmanager
def metered(subject):
    if subject.device.type == "cpu":
        with _Storages() as storages:
            yield Meter(storages, 0)
        return
    gc.collect()
    allocator = torch.get_device_module(subject.device)
    allocator.reset_peak_memory_stats()
    yield Meter(allocator, allocator.memory_allocated())


def held_bytes(subject, build):
    """What the result of `build()` keeps alive."""
    with metered(subject) as meter:
        _result = build()
    return meter.held()
