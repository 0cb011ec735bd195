"""A warm fork server for each platform, and the watch over its runs."""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tools.mutation import inside, journal
from tools.mutation.platforms import PLATFORMS

Result = TypeVar("Result")

_TICK_SECONDS = 1.0
# A test hangs if all its processes have slept for this many ticks. Under load they would be waiting to run instead.
_IDLE_TICKS = 40
_IDLE_SHARE = 0.1
_MOST_BYTES = 8 << 30


@dataclass(frozen=True)
class Outcome:
    passed: list[str]
    failed: str | None
    failure: str | None
    seconds: float


class Server:
    """multiprocessing has one fork server to a process, so each platform gets a process that owns one."""

    def __init__(self, platform: str, search_path: list[Path]) -> None:
        """`search_path` starts with the snapshot. The process starts at the first call."""
        context = multiprocessing.get_context("spawn")
        self._connection, self._far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(platform, search_path, self._far_end))

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._process.pid is None:
            self._process.start()
            self._far_end.close()
        self._connection.send((function, arguments))
        result: Result = self._connection.recv()
        return result

    def close(self) -> None:
        if self._process.pid is not None:
            self._process.terminate()
            self._process.join()


def trace_on_server(tracing: inside.Tracing, log: Path) -> bool:
    """Whether the run reached its end."""
    from conformance.faults.forking import forked

    with forked(log, inside.trace_tests, tracing) as process:
        process.join()
        return process.exitcode == 0


def run_on_server(platform: str, limits: dict[str, float], budget: float) -> Outcome:
    """`limits` has the CPU seconds after which each test hangs. No test starts once `budget` is spent."""
    from conformance.faults.forking import forked

    with tempfile.TemporaryDirectory() as folder:
        events = Path(folder, "events")
        with forked(Path(folder, "log"), inside.run_tests, platform, list(limits), events) as process:
            ending, seconds = _watch(process, events, limits, budget)
        failures = {entry["test"]: entry["failure"] for entry in journal.entries(events)}
    passed = [test for test, failure in failures.items() if not failure]
    failed = next((test for test, failure in failures.items() if failure), None)
    if ending == "spent" or (failed is None and passed):
        return Outcome(passed, None, None, seconds)
    failed = failed or next(iter(limits))
    return Outcome(passed, failed, ending or failures.get(failed, "did not start"), seconds)


def _watch(process: BaseProcess, events: Path, limits: dict[str, float], budget: float) -> tuple[str | None, float]:
    fork_server = psutil.Process(psutil.Process(process.pid).ppid())
    start = test_start = used = inside.cpu_seconds(fork_server)
    test, idle_ticks = next(iter(limits)), 0
    while True:
        process.join(_TICK_SECONDS)
        before, used = used, inside.cpu_seconds(fork_server)
        if not process.is_alive():
            return None, used - start
        if (noted := journal.entries(events)) and noted[-1]["test"] != test:
            test, test_start, idle_ticks = noted[-1]["test"], used, 0
            if used - start > budget:
                return "spent", used - start
        is_awake, held = _state(fork_server)
        idle_ticks += not is_awake and used - before < _IDLE_SHARE * _TICK_SECONDS
        if idle_ticks > _IDLE_TICKS or used - test_start > limits[test]:
            return "hung", used - start
        if held > _MOST_BYTES:
            return "ran out of memory", used - start


def _state(fork_server: psutil.Process) -> tuple[bool, int]:
    """Whether any of its children can run, and the memory of the largest."""
    is_awake, held = False, 0
    for process in fork_server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            is_awake |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            held = max(held, process.memory_info().rss)
    return is_awake, held


def _serve(platform: str, search_path: list[Path], connection: Connection) -> None:
    """The gate is imported only from here on, so that it is the snapshot's."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.chdir(search_path[0])
    sys.path[:0] = map(str, search_path)
    os.environ.update(PLATFORMS[platform].variables)
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.pop("NUMBA_CACHE_DIR", None)
    from conformance.devices import find_device
    from conformance.faults.forking import warm_server

    with warm_server(find_device(PLATFORMS[platform].device)), suppress(EOFError, KeyboardInterrupt):
        while True:
            function, arguments = connection.recv()
            connection.send(function(*arguments))
