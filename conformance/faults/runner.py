"""Runs the gate's contracts again and again, each time in a new process."""

import json
import os
import sys
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

from conformance.faults.fault import Edit
from conformance.faults.forking import forked
from conformance.faults.planting import edited_sources, plant
from conformance.report.model import CONFORMS, FAILS
from conformance.run import watchdog
from conformance.run.settings import OURS

_GATE = Path(__file__).absolute().parents[1]
# Each case has a limit of its own. This one is for whatever lies between cases.
_RUN_SECONDS = 3600
_LOG_LINES = 15


class RunError(Exception):
    """The run broke outside any contract."""


@dataclass(frozen=True)
class Verdict:
    contract: str
    passed: bool
    seconds: float
    cases: int
    smallest_case: str | None
    message: str | None


@dataclass(frozen=True)
class Run:
    """`contracts` names files, tests or single contracts; without any, all that `options` select are run."""

    options: Sequence[str]
    contracts: Sequence[str]
    hang_seconds: int
    shrink_seconds: int
    edits: Sequence[Edit] = ()


def perform(run: Run) -> list[Verdict]:
    """The verdict of each contract that ran. A run with edits stops at its first failure."""
    with tempfile.TemporaryDirectory(prefix="mindspeed-fault-") as name:
        folder = Path(name)
        if run.edits:
            plant(run.edits, folder)
        with forked(folder / "log", _run_contracts, run, list(edited_sources(run.edits)), folder) as process:
            process.join(_RUN_SECONDS)
        return _verdicts(folder)


def _verdicts(folder: Path) -> list[Verdict]:
    if (folder / "running").exists():
        notes = watchdog.Notes(folder, "run")
        seconds = notes.stack.stat().st_mtime - (folder / "running").stat().st_mtime
        return [Verdict((folder / "running").read_text(), False, seconds, 1, notes.last_case(), notes.last_words())]
    report = json.loads((folder / "report.json").read_text("utf-8")) if (folder / "report.json").exists() else None
    if report is None or report["incomplete"]:
        log = (folder / "log").read_text(errors="replace") if (folder / "log").exists() else "it never started"
        raise RunError("\n".join(["the run broke outside any contract:", *log.splitlines()[-_LOG_LINES:]]))
    return [
        Verdict(c["name"], c["verdict"] == CONFORMS, c["seconds"], c["cases"], c["smallest_case"], c["message"])
        for c in report["contracts"]
        if c["verdict"] in (CONFORMS, FAILS)
    ]


def _run_contracts(run: Run, edited_modules: list[str], folder: Path) -> None:
    if OURS in sys.modules:
        raise RunError(f"{OURS} was imported before a fault could be planted")
    # Ranks are given this process's search path, and other programs its variables and its folder.
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    os.chdir(folder)
    for module in edited_modules:
        import_module(module)

    files = dict.fromkeys(_GATE / "contracts" / name.partition("::")[0] for name in run.contracts or [""])
    arguments = ["-c", str(_GATE / "verify.ini"), *map(str, files), "-q", "--disable-warnings", *run.options]
    arguments += ["--timeout", str(run.hang_seconds), f"--json={folder / 'report.json'}"]
    with mock.patch("conformance.search.SHRINK_SECONDS", run.shrink_seconds):
        pytest.main([*arguments, *(["--exitfirst"] if run.edits else [])], [_Supervisor(run, folder)])


class _Supervisor:
    """Picks the named contracts, and leaves word of the one that is running, in case it crashes or hangs."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run, self._folder = run, folder

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if wanted := self._run.contracts:
            items[:] = [item for item in items if any(is_named(_contract_name(item), name) for name in wanted)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        (self._folder / "running").write_text(_contract_name(item))
        try:
            with watchdog.watching(watchdog.Notes(self._folder, "run"), self._run.hang_seconds):
                return (yield)
        finally:
            (self._folder / "running").unlink()


def is_named(contract: str, name: str) -> bool:
    """`name` is the contract's own, or that of its test or file."""
    return contract == name or contract.startswith((f"{name}[", f"{name}::"))


def contract_file_exists(name: str) -> bool:
    return (_GATE / "contracts" / name.partition("::")[0]).is_file()


def _contract_name(item: pytest.Item) -> str:
    return item.nodeid.rpartition("contracts/")[2]
