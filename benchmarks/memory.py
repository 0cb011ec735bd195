"""Peak tensor memory, from the device's allocator: all threads and the temporaries inside operators count."""

import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch

from benchmarks.results import BenchmarkError
from conformance.meters import collect_garbage

# Runs a function, and returns the most that was held meanwhile above the level at the start of the block.
PeakOf = Callable[[Callable[[], object]], int]

_EVENT = re.compile(rb"C10 (alloc|deleted) (\d+) bytes")
_LOG_LINE = re.compile(rb"^.*CPUAllocator\.cpp.*\n", re.MULTILINE)
_STANDARD_ERROR = 2


@contextmanager
def tensor_memory(device: torch.device) -> Iterator[PeakOf]:
    """What the block builds and still holds is part of each peak that it asks for."""
    collect_garbage()
    if device.type == "cpu":
        with _allocation_log() as log:
            yield lambda work: _logged_peak(log, work)
        return
    module = torch.get_device_module(device)
    module.synchronize()
    level = module.memory_allocated()

    def peak_of(work: Callable[[], object]) -> int:
        collect_garbage()
        module.synchronize()
        module.reset_peak_memory_stats()
        work()
        module.synchronize()
        return int(module.max_memory_allocated() - level)

    yield peak_of


def held_by(forward: Callable[[], torch.Tensor], device: torch.device) -> int:
    """What a forward pass leaves on the device for backward: all that stays with its result, but for the result."""
    with tensor_memory(device) as peak_of:
        result = forward()
        return peak_of(lambda: None) - result.nbytes


def _logged_peak(log: BinaryIO, work: Callable[[], object]) -> int:
    collect_garbage()
    earlier = len(_changes(log))
    work()
    changes = _changes(log)
    level = peak = sum(changes[:earlier])
    for change in changes[earlier:]:
        level += change
        peak = max(peak, level)
    if not changes:
        raise BenchmarkError("this build of torch does not report its CPU allocations, so peak memory is unknown")
    return peak


def _changes(log: BinaryIO) -> list[int]:
    return [int(size) if kind == b"alloc" else -int(size) for kind, size in _EVENT.findall(_contents(log))]


def _contents(log: BinaryIO) -> bytes:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)


@contextmanager
def _allocation_log() -> Iterator[BinaryIO]:
    """torch's CPU allocator keeps no peak, and its profiler sees one thread. But it can log each call to stderr."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    reporting = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
    level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    earlier, stderr = (reporting.value, level.value), os.dup(_STANDARD_ERROR)
    with tempfile.TemporaryFile("a+b") as log:
        sys.stderr.flush()
        os.dup2(log.fileno(), _STANDARD_ERROR)
        reporting.value, level.value = True, 0
        try:
            yield log
        finally:
            reporting.value, level.value = earlier
            os.dup2(stderr, _STANDARD_ERROR)
            os.close(stderr)
            sys.stderr.write(_LOG_LINE.sub(b"", _contents(log)).decode(errors="replace"))
