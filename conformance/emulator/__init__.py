"""An emulated Ascend NPU: the real torch_npu on stand-in CANN libraries, with values computed on the host.

Importing this package imports neither torch nor torch_npu. docs/verifying/emulator.md says what emulation proves.

Each part imports only those below it:

    launch.py   runs a command under the emulator
    startup/    gets the emulator into a process
    models/     the operators' values
    hccl/       collectives, over gloo
    dispatch/   wraps torch_npu's kernels
    device/     memory, races and counters
    cann/       the stand-in libraries
    chips.py, errors.py
"""

from conformance.emulator.cann.standins import cann_installed
from conformance.emulator.chips import CHIPS, active_chip
from conformance.emulator.device.counters import Measurement, measure
from conformance.emulator.dispatch.registry import register_model
from conformance.emulator.errors import EmulatorError, MissingModelError, RaceError, RefusedError
from conformance.emulator.launch import environment, run_command

__all__ = [
    "CHIPS",
    "EmulatorError",
    "Measurement",
    "MissingModelError",
    "RaceError",
    "RefusedError",
    "active_chip",
    "cann_installed",
    "environment",
    "measure",
    "register_model",
    "run_command",
]
