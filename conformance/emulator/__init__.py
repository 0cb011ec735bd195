"""An emulated Ascend NPU: the real torch_npu on stand-in CANN libraries, with values computed on the host.

Importing this package imports neither torch nor torch_npu. docs/emulator.md says what emulation proves.
"""

from conformance.emulator.chips import CHIPS, active_chip
from conformance.emulator.errors import EmulatorError, MissingModelError, RaceError, RefusedError
from conformance.emulator.launch import environment, run_command
from conformance.emulator.meters import Measurement, measure
from conformance.emulator.registry import register_model
from conformance.emulator.standins import cann_installed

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
