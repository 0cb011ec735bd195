"""The record of which stand-ins were called: an empty file for each, so that any number of ranks can write it."""

import os
from pathlib import Path

USAGE_VARIABLE = "MINDSPEED_VERIFY_STAND_INS"
_noted: set[str] = set()


def note_use(name: str) -> None:
    if name not in _noted:
        _noted.add(name)
        if folder := os.environ.get(USAGE_VARIABLE):
            Path(folder, name).touch()


def usage_folder(scratch: Path) -> Path:
    return scratch / "stand-ins"


def stand_ins_used(scratch: Path | None = None) -> list[str]:
    """Each as `extension.function`: of all processes in `Against.environment(scratch)`, or else of this one."""
    return sorted(_noted if scratch is None else (path.name for path in usage_folder(scratch).glob("*")))
