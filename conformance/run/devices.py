"""Finds out where the gate runs, without importing torch into the process that asks."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from conformance import emulator

_PROBE_SECONDS = 300
_EMULATED_CARDS = 8
_VISIBLE_CARDS = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
# Drivers print to the same stream.
_MARK = "cards and chip: "
_PROBES = {
    "npu": f"""
import json, torch, torch_npu
from mindspeed_npu.backends.ascend_operators import chip_of
count = torch.npu.device_count()
print("\\n{_MARK}" + json.dumps([count, chip_of(torch.device("npu", 0)) if count else None]))
""",
    "cuda": f"""
import json, torch
print("\\n{_MARK}" + json.dumps([torch.cuda.device_count(), None]))
""",
}


class DeviceError(RuntimeError):
    """The device that was asked for cannot be had. The message says what to do."""


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    emulated: bool = False
    chip: str | None = None
    # The machine's names for the cards that this run may use, in the order in which torch numbers them.
    cards: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """What every verdict and figure is marked with."""
        return f"{self.kind} (emulated)" if self.emulated else self.kind

    @property
    def is_hardware(self) -> bool:
        return self.kind != "cpu" and not self.emulated

    @property
    def collective_backend(self) -> str:
        return {"cpu": "gloo", "npu": "hccl", "cuda": "nccl"}[self.kind]


def find_device(wanted: str, chip: str | None = None, require_hardware: bool = False) -> Device:
    """Resolves `--device`. "auto" takes a real card if there is one, and the emulator only if it is already on."""
    if wanted == "npu" or (wanted == "auto" and (chip or emulator.active_chip())):
        device = _hardware("npu") if emulator.cann_installed() else _emulated(chip)
    elif wanted == "auto":
        device = next((found for found in map(_hardware, _plausible_hardware()) if found.cards), Device())
    else:
        device = Device() if wanted == "cpu" else _hardware(wanted)
    if require_hardware and not device.is_hardware:
        raise DeviceError(
            f"--require-hardware: this run would use the {device.label}; for a real NPU, install CANN and source its "
            "set_env.sh on a machine with an Ascend card"
        )
    if device.kind != "cpu" and not device.cards:
        raise DeviceError(f"no {device.kind} card is visible: check the driver and {_VISIBLE_CARDS[device.kind]}")
    if chip and not device.emulated:
        raise DeviceError(f"--chip picks an emulated chip, but this run uses the {device.label}")
    return device


def environment_for(device: Device) -> dict[str, str]:
    """The variables that a process needs before it imports torch."""
    if device.emulated:
        return emulator.environment(str(device.chip))
    # Without CANN, torch's automatic import of an installed torch_npu fails.
    return {} if device.kind == "npu" else {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def _plausible_hardware() -> list[str]:
    kinds = ["npu"] if emulator.cann_installed() and find_spec("torch_npu") else []
    return kinds if metadata.version("torch").endswith("+cpu") else [*kinds, "cuda"]


def _emulated(chip: str | None) -> Device:
    return Device("npu", True, chip or emulator.active_chip() or "a2", _card_names("npu")[:_EMULATED_CARDS])


def _card_names(kind: str, count: int = _EMULATED_CARDS) -> tuple[str, ...]:
    visible = os.environ.get(_VISIBLE_CARDS[kind])
    names = visible.replace(",", " ").split() if visible else map(str, range(count))
    return tuple(names)[:count]


def _hardware(kind: str) -> Device:
    if kind == "npu" and not find_spec("torch_npu"):
        raise DeviceError("CANN is installed but torch-npu is not: install the torch-npu release that matches torch")
    environment = {**os.environ, **environment_for(Device(kind))}
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBES[kind]],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
            env=environment,
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"the {kind} driver did not answer within {_PROBE_SECONDS} s") from None
    if probe.returncode:
        cause = _first_error(probe.stderr) or f"exit status {probe.returncode}"
        advice = "source CANN's set_env.sh, and install matching torch, torch-npu and CANN releases"
        raise DeviceError(f"torch cannot reach the {kind} ({cause}){': ' + advice if kind == 'npu' else ''}")
    (count, chip), _ = json.JSONDecoder().raw_decode(probe.stdout.partition(_MARK)[2])
    return Device(kind, False, chip, _card_names(kind, count))


def _first_error(output: str) -> str:
    """The root of a chain of exceptions: the last only says that torch's automatic import of torch_npu failed."""
    found = re.search(r"^[\w.]*(Error|Exception): .*", output, re.MULTILINE)
    return found[0].strip() if found else output.strip().rpartition("\n")[2]
