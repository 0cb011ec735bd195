"""Runs a child in the foreground, as a shell would."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

_CANARY_SECONDS = 0.5


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the child's exit status. Ctrl-C, or a request to terminate, reaches it and its children exactly once.

    Once, because a second would interrupt their clean-up. A terminal signals the whole process group and `kill` only
    this process. An idle canary in the group tells the two apart, by dying or not.
    """
    with ExitStack() as stack:

        def new_canary() -> subprocess.Popen[bytes]:
            idle = stack.enter_context(subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE))
            stack.callback(idle.kill)
            return idle

        def pass_on(number: int, _: object) -> None:
            try:
                canaries[-1].wait(_CANARY_SECONDS)
            except subprocess.TimeoutExpired:
                _signal_within_our_group(child.pid, number)
            else:
                canaries.append(new_canary())

        canaries = [new_canary()]
        child = stack.enter_context(subprocess.Popen(command, env=environment))
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        return child.wait()


def _signal_within_our_group(child: int, number: int) -> None:
    """Signals the child, and those of its descendants that a terminal would."""
    import psutil  # The installer imports this module before psutil is there.

    with suppress(psutil.NoSuchProcess):
        for pid in [child, *(process.pid for process in psutil.Process(child).children(recursive=True))]:
            with suppress(ProcessLookupError):
                if pid == child or os.getpgid(pid) == os.getpgrp():
                    os.kill(pid, number)
