"""What happens inside a forked run of pytest."""

import mmap
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import pytest

from tools.mutation import journal
from tools.mutation.platforms import PLATFORMS

# The caller tells a hang by the work done, which the machine's load does not change.
_OPTIONS = ["-q", "--disable-warnings", "-p", "xdist.plugin", "-p", "no:cacheprovider", "--timeout", "3600"]
_ALSO_EMULATED = ("test_attention", "test_fusions", "test_script", "test_stand_ins", "test_switch")
ON_IMPORT = "(import)"


@dataclass(frozen=True)
class Tracing:
    platform: str
    max_ranks: int
    # The tests that an earlier run has traced.
    known: frozenset[str]
    probes: Path
    traces: Path


def cpu_seconds(server: psutil.Process) -> float:
    """What the fork server's children have used, the dead ones included."""
    total = 0.0
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def run_tests(platform: str, tests: Sequence[str], events: Path) -> None:
    """Runs the tests in this order, as far as the first failure, and does not shrink it."""
    files = dict.fromkeys(test.partition("::")[0] for test in tests)
    with _without_shrinking():
        pytest.main([*files, *_OPTIONS, "--device", PLATFORMS[platform].device], [_Witness(tests, events)])


def trace_tests(tracing: Tracing) -> None:
    """Notes the cost of each test, and the probes that it sets. Searches are cut to a third."""
    chosen = PLATFORMS[tracing.platform]
    with _without_shrinking(), mock.patch.dict("conformance.search._EXAMPLES_AT_DEPTH", default=1 / 3):
        status = pytest.main([*chosen.tests, *_OPTIONS, "--device", chosen.device], [_Tracer(tracing)])
    os._exit(status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED))


@contextmanager
def _without_shrinking() -> Iterator[None]:
    import hypothesis

    from conformance import search

    usual = search._settings

    def settings(*arguments: Any) -> hypothesis.settings:
        return hypothesis.settings(usual(*arguments), phases=[hypothesis.Phase.generate])

    with mock.patch.multiple(search, SHRINK_SECONDS=0, _settings=settings):
        yield


class _Witness:
    def __init__(self, tests: Sequence[str], events: Path) -> None:
        self._tests, self._events = tests, events

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        found = {item.nodeid: item for item in items}
        items[:] = [found[test] for test in self._tests if test in found]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            test = next((test for test in self._tests if test.startswith(report.nodeid)), self._tests[0])
            self._fail(test, report.longreprtext)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        journal.append(self._events, {"test": nodeid, "failure": "crashed"})  # unless a later line says otherwise

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._fail(report.nodeid, report.longreprtext)
        elif report.when == "teardown":
            journal.append(self._events, {"test": report.nodeid, "failure": None})

    def _fail(self, test: str, account: str) -> None:
        error = re.search(r"^(?:E +)?([\w.]*(?:Error|Exception|Failed|Mismatch): .*|assert .*)", account, re.MULTILINE)
        journal.append(self._events, {"test": test, "failure": (error[1] if error else account[-200:])[:200]})
        os._exit(1)


class _Tracer:
    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        with tracing.probes.open("r+b") as file:
            self._probes = mmap.mmap(file.fileno(), 0)
        self._server = psutil.Process(os.getppid())
        self._seconds = 0.0
        self._outcomes: set[str] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._is_worth_it(item)]
        self._note(ON_IMPORT)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._outcomes.add(report.outcome)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        self._note(item.nodeid)
        return result

    def _is_worth_it(self, item: pytest.Item) -> bool:
        """The emulator is slow, so it takes only what is made for it, and the small end of the quick gate."""
        ranks = max((mark.args[0] for mark in item.iter_markers("ranks")), default=1)
        if item.nodeid in self._tracing.known or ranks > self._tracing.max_ranks:
            return False
        if self._tracing.platform != "cpu" and "portable" in item.nodeid.partition("[")[2]:
            return False
        if self._tracing.platform != "npu" or item.get_closest_marker("emulator") or item.path.stem in _ALSO_EMULATED:
            return True
        if (mark := item.get_closest_marker("contract")) is None:
            return False
        is_quick = ranks <= 2 and all(each.args == ("quick",) for each in item.iter_markers("depth"))
        return is_quick or bool(mark.kwargs["terms"].devices)

    def _note(self, test: str) -> None:
        reached = [found.start() for found in re.finditer(b"\x01", self._probes[:])]
        self._probes[:] = bytes(len(self._probes))
        before, self._seconds = self._seconds, cpu_seconds(self._server)
        entry = {"test": test, "seconds": round(self._seconds - before, 2), "passed": self._outcomes <= {"passed"}}
        journal.append(self._tracing.traces, {**entry, "reached": reached})
        self._outcomes.clear()
