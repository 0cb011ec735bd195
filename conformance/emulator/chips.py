"""The chips that can be emulated, and the one that this process has."""

import os

from conformance.emulator.startup import CHIP_VARIABLE, hooked

CHIPS = ("a2", "a3", "950")

_settled: str | None = None


def active_chip() -> str | None:
    """The chip that this process emulates, or None. It follows the environment until the device is first used."""
    return _settled or (os.environ.get(CHIP_VARIABLE, CHIPS[0]) if hooked() else None)


def settle() -> None:
    global _settled
    _settled = active_chip()
