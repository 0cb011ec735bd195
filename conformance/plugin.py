"""The pytest plugin: options, the device, and the parts that select, serve and report contracts.

It imports no torch, because the emulated NPU has to be in place first.
"""

import dataclasses
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import psutil
import pytest

from conformance import emulator
from conformance.devices import Device, DeviceError, environment_for, find_device
from conformance.report.recorder import Recorder
from conformance.settings import Settings, add_options, usage_problem

_SETTINGS = pytest.StashKey[Settings]()

# A worker with eight Megatron ranks, which share most of their pages.
_BYTES_PER_WORKER = 4 << 30
_MOST_WORKERS = 8
_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MARKERS = (
    "contract(terms): set by @contract",
    "ranks(count): the size of the ranks fixture",
    "depth(name): the shallowest of quick, default and deep that runs the test",
    "emulator: runs only on the emulated NPU",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance")
    add_options(group.addoption)
    group.addoption("--exit-with-verdict", action="store_true", help="exit as mindspeed-verify does: 0, 1 or 2")
    group.addoption("--launched-ranks", action="store_true", help="set by mindspeed-verify under torchrun")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    device = settings_of(config).device
    if device.emulated and emulator.active_chip() == device.chip:
        return
    try:
        os.environ.update({"OMP_NUM_THREADS": "1", **environment_for(device)})
    except emulator.EmulatorError as error:
        raise pytest.UsageError(str(error)) from None
    # The emulator comes into a process at its start, so this one hands over to another.
    if device.emulated:
        _run_again(config)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config, settings_of(config)))
    # The xdist controller runs no test, and is spared the import of torch.
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        from conformance.session import ContractSession

        config.pluginmanager.register(ContractSession(config, settings_of(config)))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["device"] = dataclasses.asdict(settings_of(node.config).device)


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Any:
    """`-n auto` takes no more workers than memory allows, and on hardware one, since a layout takes every card."""
    wanted = yield
    if settings_of(config).device.is_hardware:
        return min(wanted, 1)
    limits = [text for name in _CGROUP_MEMORY_LIMITS if (text := _read(Path(name))).isdigit()]
    memory = min([psutil.virtual_memory().available, *map(int, limits)])
    return min(wanted, _MOST_WORKERS, max(1, memory // _BYTES_PER_WORKER))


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
    if hasattr(config, "workerinput"):
        fields = config.workerinput["device"]
        return Settings.from_options(options, Device(**{**fields, "cards": tuple(fields["cards"])}))
    if problem := usage_problem(options):
        raise pytest.UsageError(problem)
    if not all(part.isidentifier() for part in options.impl.split(".")) or not find_spec(options.impl.split(".")[0]):
        raise pytest.UsageError(f"--impl: there is no module named {options.impl!r} here or on PYTHONPATH")
    try:
        return Settings.from_options(options, find_device(options.device, options.chip, options.require_hardware))
    except DeviceError as error:
        raise pytest.UsageError(str(error)) from None


def _read(path: Path) -> str:
    return path.read_text().strip() if path.is_file() else ""
