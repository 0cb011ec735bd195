"""The process that measures: its allocator, its cores, and the name of its hardware."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from conformance.run.devices import Device, environment_for

# glibc then keeps freed pages, in one heap for all threads. Otherwise page faults are much of every time.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


def environment(device: Device, threads: int) -> dict[str, str]:
    pools = dict.fromkeys(_THREAD_POOLS, str(threads))
    return {**os.environ, **environment_for(device), **ALLOCATOR, **pools, "TOKENIZERS_PARALLELISM": "false"}


def usable_cores() -> list[int]:
    """Last first, since the first serves most interrupts. A core's second hardware thread comes after all cores."""
    cpus = sorted(os.sched_getaffinity(0), reverse=True)
    first_of_core = {_siblings(cpu): cpu for cpu in reversed(cpus)}.values()
    return sorted(cpus, key=lambda cpu: cpu not in first_of_core)


def confine_to(cores: Sequence[int]) -> None:
    """Moves every thread of this process, so that a worker thread gets no core that its peer lacks."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def processor() -> str:
    description = Path("/proc/cpuinfo").read_text()
    name, family = (re.search(rf"^{key}\s*: (.*)", description, re.MULTILINE) for key in ("model name", "cpu family"))
    matmul = [flag for flag in ("amx_bf16", "avx512_bf16", "bf16", "avx2") if re.search(rf"\b{flag}\b", description)]
    details = [*([f"family {family[1]}"] if family else []), *matmul[:1], f"{os.cpu_count()} CPUs"]
    return f"{name[1] if name else platform.machine()} ({', '.join(details)})"


def versions(distributions: Sequence[str]) -> dict[str, str]:
    """Of Python, and of those that are installed."""
    found = {"Python": platform.python_version()}
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _siblings(cpu: int) -> str:
    path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return path.read_text() if path.exists() else str(cpu)
