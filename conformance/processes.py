"""Runs a child in the foreground, as a shell would."""

import signal
import subprocess
from collections.abc import Mapping, Sequence


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the child's exit status. It outlives neither Ctrl-C nor a request to terminate this process."""
    with subprocess.Popen(command, env=environment) as child:
        handlers = {
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
            signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: child.send_signal(signal.SIGINT)),
        }
        try:
            return child.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
