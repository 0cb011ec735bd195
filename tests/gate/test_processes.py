import os
import signal
import subprocess
import sys

import pytest

COUNTING = """
import signal, sys
waited = {signal.SIGINT, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, waited)
print("ready", flush=True)
print([signal.sigtimedwait(waited, seconds) is not None for seconds in (20, 1)])
"""
# The program is a grandchild, as under a launch script.
RUNNING = """
import os, signal, sys
from conformance.system.foreground import run_to_end
signal.signal(signal.SIGINT, signal.default_int_handler)
run_to_end(["sh", "-c", '"$0" -c "$1"; true', sys.executable, sys.argv[1]], os.environ)
"""


@pytest.mark.skipif(not hasattr(signal, "sigtimedwait"), reason="needs sigtimedwait")
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_reaches_the_program_exactly_once(request, send, number):
    command = [sys.executable, "-c", RUNNING, COUNTING]
    options = {"cwd": request.config.rootpath, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as run:
        assert run.stdout.readline() == "ready\n"
        send(run.pid, number)
        assert run.communicate(timeout=60)[0] == "[True, False]\n"
