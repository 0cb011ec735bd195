"""The paths that only a machine with CANN takes, on a fake CANN folder and fake packages."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from conformance.ranks.hosts import ThisHost
from conformance.run.devices import Device, DeviceError, environment_for, find_device
from conformance.run.settings import Settings

FAKE_TORCH = """
import atexit, os, sys, types

sys.modules["mindspeed_npu.backends.ascend_operators"] = types.SimpleNamespace(chip_of=lambda device: "a3")
npu = types.SimpleNamespace(device_count=lambda: os.environ["ASCEND_RT_VISIBLE_DEVICES"].count(",") + 1)
device = lambda *place: place
atexit.register(os.write, 1, b"[2026-01-01 00:00:00] a driver's log, not in UTF-8: \\xb4\\n")
"""
BROKEN_TORCH = """
try:
    raise ImportError("libhccl.so: cannot open shared object file")
except ImportError as error:
    raise RuntimeError("Failed to load the backend extension: torch_npu.") from error
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64" / "libascendcl.so").touch()
    (tmp_path / "torch.py").write_text(FAKE_TORCH)
    (tmp_path / "torch_npu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("MINDSPEED_EMULATED_CHIP", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path


def test_the_probe_finds_the_visible_cards_among_a_drivers_logs(machine):
    device = find_device("npu", require_hardware=True)
    assert device == Device("npu", emulated=False, chip="a3", cards=("4", "5", "7"))
    assert environment_for(device) == {}


def test_a_broken_stack_is_one_sentence_with_the_root_cause(machine):
    (machine / "torch.py").write_text(BROKEN_TORCH)
    with pytest.raises(DeviceError, match=r"^[^\n]*libhccl\.so[^\n]*set_env\.sh[^\n]*$"):
        find_device("npu")


def test_two_workers_lease_different_cards(machine):
    first, second = (ThisHost(Settings(device=find_device("npu"))) for _ in range(2))
    first.reserve(1)
    second.reserve(2)
    assert (first.capacity, first.card(0), second.card(0), second.card(1)) == (3, 0, 1, 2)
    assert not second.holds(3)


def make_environment(folder, **releases):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for name, version in releases.items():
        add_release(packages, name, version)
    return packages


def add_release(packages, name, version, *needs):
    (packages / name).mkdir()
    (packages / name / "__init__.py").write_text(f"VERSION = {version!r}")
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
    (packages / f"{name}-{version}.dist-info").mkdir()
    (packages / f"{name}-{version}.dist-info" / "METADATA").write_text("\n".join(lines))


def test_tox_borrows_the_installed_stack_even_after_an_emulated_run(request, tmp_path, monkeypatch):
    make_environment(tmp_path / "training", torch="2.7.1", torch_npu="2.7.1", numpy="1.26.4", megatron="0")
    own = make_environment(tmp_path / "tox", torch="2.13.0", torch_npu="2.13.0")
    add_release(own, "mindspeed_conformance", "0", "torch>=2", "megatron-core", "numba", 'ruff; extra == "dev"')
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name / "bin") for name in ("tox", "training")))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "tox" / "bin" / "python"))
    installs = []

    def pip(*arguments, action="install"):
        if action == "install":
            installs.append(arguments)
            return
        for name in arguments[1:]:
            for folder in own.glob(f"{name.replace('-', '_')}*"):
                shutil.rmtree(folder)

    spec = importlib.util.spec_from_file_location("install", request.config.rootpath / "tools" / "install.py")
    install = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(install)
    vars(install).update(pip=pip, OWN_PACKAGES=str(own), BORROWING=own / "borrowed.pth")
    install.borrow_installed_stack([])

    assert installs[-1] == ("numba", "torch==2.7.1", "numpy==1.26.4")
    check = "import torch, torch_npu, megatron; assert torch.VERSION == torch_npu.VERSION == '2.7.1'"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)
