"""Gets a verdict for code that hangs or crashes the interpreter.

A worker notes what it is about to run, and is ended with a stack dump if that takes too long. The controller reads
the notes of a worker that it lost, and the public names involved are not tried again.
"""

import faulthandler
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

_STACK_LINES = 25
_STANDARD_ERROR = 2


@dataclass(frozen=True)
class Notes:
    """The files of one worker, in a folder that the whole run shares."""

    folder: Path
    worker: str

    @property
    def case(self) -> Path:
        return self.folder / f"{self.worker}.case"

    @property
    def stack(self) -> Path:
        return self.folder / f"{self.worker}.stack"

    def last_case(self) -> str | None:
        return (self.case.read_text() or None) if self.case.exists() else None

    def last_words(self) -> str:
        lines = self.stack.read_text(errors="replace").splitlines() if self.stack.exists() else []
        what = "hung, and was ended" if lines and lines[0].startswith("Timeout") else "crashed the interpreter"
        # A dump lists the main thread last.
        starts = [number for number, line in enumerate(lines) if line.startswith(("Thread ", "Current thread"))]
        return "\n".join([f"The contract {what}.", *lines[:1], *lines[max(starts, default=1) :][:_STACK_LINES]])

    def give_up_on(self, names: Iterable[str]) -> None:
        for name in names:
            (self.folder / f"{name}.lost").touch()

    def given_up(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if (self.folder / f"{name}.lost").exists()]


@dataclass(frozen=True)
class _Watch:
    notes: Notes
    stack: TextIO
    seconds: float


_watch: _Watch | None = None


@contextmanager
def watching(notes: Notes, seconds: float) -> Iterator[None]:
    """Ends this process if the block, or any one case inside it, takes more than `seconds`."""
    global _watch
    with notes.stack.open("w") as stack:
        _watch = _Watch(notes, stack, seconds)
        faulthandler.enable(stack)
        begin_case("")
        try:
            yield
        finally:
            _watch = None
            faulthandler.cancel_dump_traceback_later()
            faulthandler.enable(_STANDARD_ERROR)


def begin_case(description: str) -> None:
    if _watch:
        _watch.notes.case.write_text(description)
        allow(0)


def allow(extra_seconds: float) -> None:
    """Restarts the clock, for a wait that has a limit of its own."""
    if _watch:
        faulthandler.dump_traceback_later(_watch.seconds + extra_seconds, exit=True, file=_watch.stack)
