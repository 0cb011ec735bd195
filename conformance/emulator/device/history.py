"""Who has used an allocation, on which stream, and from which line of the program."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch
import typing_extensions

from conformance.emulator.device.views import View

# The operator, and the code and line that called it; inside backward there may be only the name of an autograd node.
Site = tuple[str, CodeType | str, int]

_TORCH = os.path.dirname(torch.__file__)
_EMULATOR = Path(__file__).parents[1]
# torch, the emulator, and the wrappers that they and the device adaptor put around their functions.
_NOT_CALLERS = (
    typing_extensions.__file__,
    contextlib.__file__,
    _TORCH + os.sep,
    f"{_TORCH}_npu{os.sep}",
    str(_EMULATOR) + os.sep,
    str(_EMULATOR.parents[1] / "mindspeed_npu" / "megatron" / "patches" / "device.py"),
)


class PendingAccess(NamedTuple):
    """A use by a collective that nobody has waited for. Collectives on one communication stream run in order."""

    view: View
    writes: bool
    site: Site
    comm_stream: object


class History:
    """What has been done to one allocation."""

    __slots__ = ("borrowers", "in_flight", "owner", "protected", "uses")

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner  # The stream whose next allocation may get this memory; 0 if there is none.
        self.uses: dict[int, dict[tuple[View, bool], tuple[int, Site]]] = {}
        self.in_flight: list[PendingAccess] = []
        self.borrowers: dict[int, tuple[int, Site, bool]] = {}  # Each other stream's last use; was it in backward?
        self.protected: tuple[int, ...] = ()  # The streams given to record_stream.

    def __del__(self) -> None:
        for stream, (tick, site, in_backward) in self.borrowers.items():
            if stream not in self.protected and sys.meta_path is not None:  # Not at interpreter exit.
                freed = Free(stream, tick, site, in_backward, call_site("free"))
                unchecked_frees.setdefault(self.owner, []).append(freed)


class Free(NamedTuple):
    """A free of memory that another stream has used."""

    borrower: int
    tick: int
    used_at: Site
    in_backward: bool
    freed_at: Site


# By the stream that owned the memory.
unchecked_frees: dict[int, list[Free]] = {}


def call_site(operator: str) -> Site:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_NOT_CALLERS):
            return operator, frame.f_code, frame.f_lineno
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return operator, node.name() if node else "torch", 0


def describe(site: Site) -> str:
    operator, code, line = site
    if isinstance(code, str):
        return f"{operator} in {code}"
    return f"{operator} at {code.co_filename}:{line} in {code.co_name}"
