"""Finds reads, writes and frees that nothing orders after an earlier use of the same bytes.

Each allocation keeps, for each stream, the last read and the last write of each view. runtime.c keeps the clocks. The
sanitizers of torch and torch_npu are not used: they are thread-local dispatch modes, compare whole tensors by their
first address, and take a stack trace for each operator.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import torch

from conformance.emulator.cann import runtime
from conformance.emulator.device import counters
from conformance.emulator.device.history import History, Site, describe, unchecked_frees
from conformance.emulator.device.memory import Block
from conformance.emulator.device.views import View
from conformance.emulator.errors import RaceError

# A block, which of its elements, and whether they are written.
Access = tuple[Block, View, bool]

_MAX_REMEMBERED = 4096


def history_of(block: Block) -> History:
    if block.history is None:
        block.history = History()
    return block.history


def allocated(blocks: Sequence[Block], stream: int) -> None:
    """Notes new allocations. A free is judged here, when the memory could be handed out again."""
    for block in blocks:
        history_of(block).owner = stream
    for freed in unchecked_frees.pop(stream, ()):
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


def check(accesses: Sequence[Access], stream: int, site: Site, comm_stream: object = None) -> None:
    """Raises RaceError unless the next task on the stream follows every conflicting use of these elements."""
    for block, view, writes in accesses:
        history = block.history
        if history is None:
            continue
        for other_view, other_writes, other_site, other_comm_stream in history.in_flight:
            if other_comm_stream is not comm_stream and (writes or other_writes) and view.overlaps(other_view):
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


def record(accesses: Sequence[Access], stream: int, site: Site, *, protected: bool = False) -> None:
    """Notes that the stream's latest task used these elements. `protected` uses cannot be overtaken by a free."""
    tick = runtime.library.emulator_known(stream, stream)
    use = (tick, site)
    for block, view, writes in accesses:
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


def _report(problem: str, *, earlier: Site, later: Site) -> NoReturn:
    message = f"Race on the emulated NPU. {problem}\n  earlier: {describe(earlier)}\n  later:   {describe(later)}"
    counters.note_race(message)
    raise RaceError(message)
