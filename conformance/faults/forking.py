"""Starts run after run of pytest, and pays for the imports once.

One fork server has loaded torch and Megatron. Each run is forked from it, and so are that run's ranks, so nothing that
a fault has damaged outlives its run.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import MappingProxyType
from typing import Any
from unittest import mock

from conformance.run.devices import Device, environment_for
from conformance.system.lifetime import lead_group_until_parent_ends

# multiprocessing has no public way to share its fork server, or to stop it.
_SERVER: Any = vars(forkserver)["_forkserver"]
_SERVER_ACCESS = ("_forkserver_address", "_forkserver_authkey")


@contextmanager
def warm_server(device: Device, settings: Mapping[str, str] = MappingProxyType({})) -> Iterator[None]:
    """Inside the block, `forked` runs on `device`, with these `settings` in its environment."""
    variables = {**environment_for(device), **settings, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # Options and plugins meant for other projects could deselect contracts or rerun failures.
    variables.update(PYTHONWARNINGS="ignore", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    device_modules = ["torch", "torch_npu"] if device.emulated else []
    forkserver.set_forkserver_preload([*device_modules, "conformance.faults.warm", "conformance.faults.runner"])
    with mock.patch.dict(os.environ, variables):
        forkserver.ensure_running()
    try:
        yield
    finally:
        os.kill(_SERVER._forkserver_pid, signal.SIGKILL)
        _SERVER._stop()


@contextmanager
def forked(log: Path, function: Callable[..., object], *arguments: Any) -> Iterator[BaseProcess]:
    """Calls `function` in a new process, which ends with the block, as does whatever it started."""
    access = {key: value for key, value in vars(_SERVER).items() if key in _SERVER_ACCESS}
    process = multiprocessing.get_context("forkserver").Process(target=_call, args=(log, access, function, arguments))
    process.start()
    assert process.pid is not None
    try:
        yield process
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _call(log: Path, access: dict[str, Any], function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    lead_group_until_parent_ends()
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    vars(_SERVER).update(access)
    with mock.patch.object(_SERVER, "ensure_running"), mock.patch.object(forkserver, "ensure_running"):
        function(*arguments)
