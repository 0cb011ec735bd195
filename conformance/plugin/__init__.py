"""The pytest plugin: options, the device, and the parts that select, serve and report contracts.

It imports no torch, because the emulated NPU has to be in place first.
"""

import dataclasses
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import pytest

from conformance import emulator
from conformance.report.recorder import Recorder
from conformance.report.stale import remove_stale_reports
from conformance.run.devices import Device, DeviceError, environment_for, find_device
from conformance.run.implementations import absent_names
from conformance.run.settings import Settings, add_options, usage_problem
from conformance.run.watchdog import Notes
from conformance.system.memory import available_bytes

_SETTINGS = pytest.StashKey[Settings]()
_NOTES = pytest.StashKey[Notes]()

# A worker with eight Megatron ranks, which share most of their pages.
_BYTES_PER_WORKER = 4 << 30
_MOST_WORKERS = 8
_MARKERS = (
    "contract(terms): set by @contract",
    "ranks(count): the size of the ranks fixture",
    "depth(name): the shallowest of quick, default and deep that runs the test",
    "npu_contract: set by @contract where its devices or chip name the NPU",
    "emulator: runs only on the emulated NPU",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance")
    add_options(group.addoption)
    group.addoption("--exit-with-verdict", action="store_true", help="exit as mindspeed-verify does: 0, 1 or 2")
    group.addoption("--status-of-failing", type=int, default=1, help="set by mindspeed-verify")
    group.addoption("--launched-ranks", action="store_true", help="set by mindspeed-verify under torchrun")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    device = settings_of(config).device
    if device.emulated and emulator.active_chip() == device.chip:
        return
    os.environ.update({"OMP_NUM_THREADS": "1", **environment_for(device)})
    # The emulator comes into a process at its start, so this one hands over to another.
    if device.emulated:
        _run_again(config)


def pytest_configure(config: pytest.Config) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up and report, as after Ctrl-C
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    from_controller = getattr(config, "workerinput", None)
    if from_controller:
        notes = Notes(Path(from_controller["notes_folder"]), from_controller["workerid"])
    else:
        folder = tempfile.TemporaryDirectory(prefix="mindspeed-verify-")
        config.add_cleanup(folder.cleanup)
        notes = config.stash[_NOTES] = Notes(Path(folder.name), "controller")
        config.pluginmanager.register(Recorder(config, settings_of(config), notes.folder))
    # The xdist controller runs no test, and is spared the import of torch.
    if from_controller or not config.getoption("numprocesses", None):
        from conformance.plugin.session import ContractSession

        config.pluginmanager.register(ContractSession(config, settings_of(config), notes))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    settings = settings_of(node.config)
    node.workerinput.update(
        device=dataclasses.asdict(settings.device),
        absent=settings.absent,
        notes_folder=str(node.config.stash[_NOTES].folder),
    )


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Any:
    """`-n auto` takes no more workers than memory allows, and on hardware one, since a layout takes every card."""
    wanted = yield
    if settings_of(config).device.is_hardware:
        return min(wanted, 1)
    return min(wanted, _MOST_WORKERS, max(1, available_bytes() // _BYTES_PER_WORKER))


def settings_of(config: pytest.Config) -> Settings:
    if _SETTINGS not in config.stash:
        config.stash[_SETTINGS] = _resolve_settings(config)
    return config.stash[_SETTINGS]


def _run_again(config: pytest.Config) -> NoReturn:
    if capture := config.pluginmanager.getplugin("capturemanager"):
        capture.stop_global_capturing()
    os.chdir(config.invocation_params.dir)
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *config.invocation_params.args])


def _resolve_settings(config: pytest.Config) -> Settings:
    options = config.option
    if from_controller := getattr(config, "workerinput", None):
        return Settings.from_options(options, Device(**from_controller["device"]), from_controller["absent"])
    remove_stale_reports(config.invocation_params.args)
    if problem := usage_problem(options):
        raise pytest.UsageError(problem)
    try:
        device = find_device(options.device, options.chip, options.require_hardware)
        absent = absent_names(options.impl, environment_for(device), options.timeout)
        return Settings.from_options(options, device, absent)
    except (DeviceError, emulator.EmulatorError, ImportError) as error:
        raise pytest.UsageError(str(error)) from None
