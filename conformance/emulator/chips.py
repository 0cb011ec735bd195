"""The chips that can be emulated, and the one that this process has."""

import os
import sys

CHIPS = ("a2", "a3", "950")
CHIP_VARIABLE = "MINDSPEED_EMULATED_CHIP"

_settled: str | None = None


def active_chip() -> str | None:
    """The chip that this process emulates, or None. It follows the environment until the device is first used."""
    return _settled or (os.environ.get(CHIP_VARIABLE, CHIPS[0]) if _hooked() else None)


def _hooked() -> bool:
    # By attribute, since the import hook runs from a copy of startup/sitecustomize.py.
    return any(hasattr(finder, "stand_in_libraries") for finder in sys.meta_path)


def settle() -> None:
    global _settled
    _settled = active_chip()
