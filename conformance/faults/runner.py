"""Runs the gate's contracts again and again, each time in a new process, and pays for the imports once.

One fork server has loaded torch and Megatron. Each run is forked from it, and so are that run's ranks, so nothing that
a fault has damaged outlives its run.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import forkserver
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from conformance import watchdog
from conformance.devices import Device, environment_for
from conformance.faults.fault import Edit
from conformance.faults.planting import edited_sources, plant
from conformance.report.model import CONFORMS, FAILS
from conformance.settings import OURS

_GATE = Path(__file__).absolute().parents[1]
# Each case has a limit of its own. This one is for whatever lies between cases.
_RUN_SECONDS = 3600
_LOG_LINES = 15
# multiprocessing has no public way to share its fork server, or to stop it.
_SERVER: Any = vars(forkserver)["_forkserver"]
_SERVER_ACCESS = ("_forkserver_address", "_forkserver_authkey")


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


@contextmanager
def warm_server(device: Device) -> Iterator[None]:
    """Inside the block, `perform` runs on `device`."""
    variables = {**environment_for(device), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # Options and plugins meant for other projects could deselect contracts or rerun failures.
    variables.update(PYTHONWARNINGS="ignore", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    device_modules = ["torch", "torch_npu"] if device.emulated else []
    forkserver.set_forkserver_preload([*device_modules, "conformance.faults.warm", __name__])
    with mock.patch.dict(os.environ, variables):
        forkserver.ensure_running()
    try:
        yield
    finally:
        os.kill(_SERVER._forkserver_pid, signal.SIGKILL)
        _SERVER._stop()


def perform(run: Run) -> list[Verdict]:
    """The verdict of each contract that ran. A run with edits stops at its first failure."""
    with tempfile.TemporaryDirectory(prefix="mindspeed-fault-") as name:
        folder = Path(name)
        if run.edits:
            plant(run.edits, folder)
        access = {key: value for key, value in vars(_SERVER).items() if key in _SERVER_ACCESS}
        arguments = run, list(edited_sources(run.edits)), folder, access
        process = multiprocessing.get_context("forkserver").Process(target=_run_contracts, args=arguments)
        process.start()
        assert process.pid is not None
        try:
            process.join(_RUN_SECONDS)
        finally:
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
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


def _run_contracts(run: Run, edited_modules: list[str], folder: Path, server_access: dict[str, Any]) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with (folder / "log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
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
    vars(_SERVER).update(server_access)
    with (
        mock.patch.object(_SERVER, "ensure_running"),
        mock.patch.object(forkserver, "ensure_running"),
        mock.patch("conformance.search.SHRINK_SECONDS", run.shrink_seconds),
    ):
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


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
