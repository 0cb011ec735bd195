"""Device memory: from live storages on the CPU, and elsewhere from the allocator, which leaves out swapped memory."""

from contextlib import contextmanager

import torch

from conformance.meters import NewStorages, collect_garbage


class _Storages(NewStorages):
    _peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._peak = max(self._peak, sum(s.nbytes() for s in self._produced if s not in self._earlier))
        return result

    def held(self):
        return self.live_bytes()

    def peak(self):
        peak, self._peak = self._peak, 0
        return peak


class _Allocator:
    """Counts requested bytes. The blocks that serve them depend on what earlier tests left in the cache."""

    def __init__(self, device):
        self._module, self._level = torch.get_device_module(device), 0
        self._level = self.held()
        self._module.reset_peak_memory_stats()

    def _read(self, statistic):
        return self._module.memory_stats().get(f"requested_bytes.all.{statistic}", 0) - self._level

    def held(self):
        collect_garbage()
        return self._read("current")

    def peak(self):
        peak = self._read("peak")
        self._module.reset_peak_memory_stats()
        return peak


@contextmanager
def metered(subject):
    """Yields a meter of bytes above the level at entry: `held()` now, and `peak()` since it was last asked."""
    if subject.device.type == "cpu":
        with _Storages() as storages:
            yield storages
    else:
        yield _Allocator(subject.device)


def held_bytes(subject, build):
    """What the result of `build()` keeps alive."""
    with metered(subject) as meter:
        _result = build()
    return meter.held()
