"""Finds reads, writes and frees that nothing orders after an earlier use of the same bytes.

Each allocation keeps, for each stream, the last read and the last write of each view. runtime.c keeps the clocks. The
sanitizers of torch and torch_npu are not used: they are thread-local dispatch modes, compare whole tensors by their
first address, and take a stack trace for each operator.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple, NoReturn

import torch
import typing_extensions

from conformance.emulator import meters, runtime
from conformance.emulator.errors import RaceError
from conformance.emulator.memory import Block, View

# A block, which of its elements, and whether they are written.
Touch = tuple[Block, View, bool]
# The operator, and the code and line that called it; inside backward there may be only the name of an autograd node.
Site = tuple[str, CodeType | str, int]

_MAX_REMEMBERED = 4096
_TORCH = os.path.dirname(torch.__file__)
# torch, the emulator, and the wrappers that they put around their functions.
_NOT_CALLERS = (
    typing_extensions.__file__,
    contextlib.__file__,
    _TORCH + os.sep,
    f"{_TORCH}_npu{os.sep}",
    os.path.dirname(__file__) + os.sep,
)


class Hold(NamedTuple):
    """A use by a collective that nobody has waited for. Collectives of one lane run in order."""

    view: View
    writes: bool
    site: Site
    lane: object


class History:
    """What has been done to one allocation."""

    __slots__ = ("borrowers", "in_flight", "owner", "protected", "uses")

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner  # The stream whose next allocation may get this memory; 0 if there is none.
        self.uses: dict[int, dict[tuple[View, bool], tuple[int, Site]]] = {}
        self.in_flight: list[Hold] = []
        self.borrowers: dict[int, tuple[int, Site, bool]] = {}  # Each other stream's last use; was it in backward?
        self.protected: tuple[int, ...] = ()  # The streams given to record_stream.

    def __del__(self) -> None:
        for stream, (tick, site, in_backward) in self.borrowers.items():
            if stream not in self.protected and sys.meta_path is not None:  # Not at interpreter exit.
                freed = _Freed(stream, tick, site, in_backward, call_site("free"))
                _freed.setdefault(self.owner, []).append(freed)


class _Freed(NamedTuple):
    borrower: int
    tick: int
    used_at: Site
    in_backward: bool
    freed_at: Site


_freed: dict[int, list[_Freed]] = {}


def call_site(operator: str) -> Site:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_NOT_CALLERS):
            return operator, frame.f_code, frame.f_lineno
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return operator, node.name() if node else "torch", 0


def history_of(block: Block) -> History:
    if block.history is None:
        block.history = History()
    return block.history


def allocated(blocks: Sequence[Block], stream: int) -> None:
    """Notes new allocations. A free is judged here, when the memory could be handed out again."""
    for block in blocks:
        history_of(block).owner = stream
    for freed in _freed.pop(stream, ()):
        if runtime.library.emulator_known(stream, freed.borrower) >= freed.tick:
            continue
        # The autograd engine protects the gradients that it passes between streams, where Python cannot see it.
        if freed.in_backward and runtime.library.emulator_allocator_known(freed.borrower) >= freed.tick:
            continue
        _report(
            f"Memory of stream {stream} was freed, and can now be reused, while stream {freed.borrower} may still use "
            "it. Call record_stream on the tensor, or wait for that stream first.",
            earlier=freed.used_at,
            later=freed.freed_at,
        )


def check(touches: Sequence[Touch], stream: int, site: Site, lane: object = None) -> None:
    """Raises RaceError unless the next task on the stream follows every conflicting use of these elements."""
    for block, view, writes in touches:
        history = block.history
        if history is None:
            continue
        for other_view, other_writes, other_site, other_lane in history.in_flight:
            if other_lane is not lane and (writes or other_writes) and view.overlaps(other_view):
                _report(
                    f"A {_verb(writes)} on stream {stream} is not ordered after a collective's {_verb(other_writes)} "
                    "of the same memory. Call wait() on the collective first.",
                    earlier=other_site,
                    later=site,
                )
        if len(history.uses) > (stream in history.uses):
            _check_other_streams(history, view, writes, stream, site)


def _check_other_streams(history: History, view: View, writes: bool, stream: int, site: Site) -> None:
    for other, uses in list(history.uses.items()):
        if other == stream:
            continue
        known = runtime.library.emulator_known(stream, other)
        for (other_view, other_writes), (tick, other_site) in reversed(list(uses.items())):
            if tick <= known:
                break
            if (writes or other_writes) and view.overlaps(other_view):
                _report(
                    f"A {_verb(writes)} on stream {stream} is not ordered after a {_verb(other_writes)} of the same "
                    f"memory on stream {other}. Use wait_stream or wait_event between them.",
                    earlier=other_site,
                    later=site,
                )


def record(touches: Sequence[Touch], stream: int, site: Site, *, protected: bool = False) -> None:
    """Notes that the stream's latest task used these elements. `protected` uses cannot be overtaken by a free."""
    tick = runtime.library.emulator_known(stream, stream)
    use = (tick, site)
    for block, view, writes in touches:
        history = block.history or history_of(block)
        uses = history.uses.get(stream)
        if uses is None:
            uses = history.uses[stream] = {}
        key = (view, writes)
        uses.pop(key, None)  # Keeps the uses in the order of their ticks.
        uses[key] = use
        if len(uses) > _MAX_REMEMBERED:
            del uses[next(iter(uses))]
        if history.owner != stream and history.owner and not protected:
            history.borrowers[stream] = (tick, site, torch._C._current_graph_task_id() != -1)


def _verb(writes: bool) -> str:
    return "write" if writes else "read"


def describe(site: Site) -> str:
    operator, code, line = site
    if isinstance(code, str):
        return f"{operator} in {code}"
    return f"{operator} at {code.co_filename}:{line} in {code.co_name}"


def _report(problem: str, *, earlier: Site, later: Site) -> NoReturn:
    message = f"Race on the emulated NPU. {problem}\n  earlier: {describe(earlier)}\n  later:   {describe(later)}"
    meters.note_race(message)
    raise RaceError(message)
