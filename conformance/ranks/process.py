"""One rank's process, seen from outside."""

import functools
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import forkserver, util
from pathlib import Path
from typing import Protocol
from unittest import mock

from conformance.ranks import worker
from conformance.run.settings import OURS, Settings

_LOG_TAIL_BYTES = 8000
_STACK_DUMP_SECONDS = 2.0
_EXIT_SECONDS = 30.0
# Imported once and then forked: a rank starts in milliseconds instead of seconds, and shares those pages.
_PRELOADED = ("conformance.ranks.worker", "conformance.contract", "conformance.differentiate", "conformance.meters")
_PRELOADED_FOR_OURS = (
    "numba",
    "torch._dynamo",
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
    "conformance.training",
)
# Not Megatron, which MindSpeed must precede, but most of the time that importing the two takes.
_PRELOADED_FOR_MINDSPEED = ("conformance.probes.operators", "torch._dynamo", "scipy.linalg", "transformers", "peft")


class Rank(Protocol):
    """A rank on this host or on another."""

    def send(self, task: bytes) -> None: ...

    def poll(self, seconds: float) -> bytes | None:
        """The pickled reply, if one comes within `seconds`. A rank's death is a reply too."""

    def stacks(self) -> str:
        """Where the rank's threads are now."""

    def kill(self) -> None:
        """Ends the rank and whatever it started."""


class RankProcess:
    def __init__(self, settings: Settings, rank: int, card: int, environment: Mapping[str, str]) -> None:
        _start_fork_server(settings)
        context = multiprocessing.get_context("forkserver")
        descriptor, log_path = tempfile.mkstemp(prefix=f"rank{rank}-", suffix=".log")
        os.close(descriptor)
        self._log = Path(log_path)
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(rank, card, far_end, log_path, dict(environment)))
        self._process.start()
        far_end.close()
        assert self._process.pid is not None
        self._pid = self._process.pid

    def send(self, task: bytes) -> None:
        self._log.write_bytes(b"")
        with suppress(ConnectionError):  # poll reports the death
            self._connection.send_bytes(task)

    def poll(self, seconds: float) -> bytes | None:
        if self._connection.poll(seconds):
            with suppress(EOFError, ConnectionError):
                return self._connection.recv_bytes()
            self._process.join(_EXIT_SECONDS)
        elif self._process.is_alive():
            return None
        status = self._process.exitcode or 0
        cause = f"of {signal.Signals(-status).name}" if status < 0 else f"with exit status {status}"
        return pickle.dumps(worker.Reply(failure=f"died {cause}:\n{self._log_tail()}"))

    def stacks(self) -> str:
        written = self._log.stat().st_size
        with suppress(ProcessLookupError):
            os.kill(self._pid, worker.DUMP_STACKS)
        deadline = time.monotonic() + _STACK_DUMP_SECONDS
        sizes = [written]
        while time.monotonic() < deadline and not (sizes[-1] > written and sizes[-1] == sizes[-2]):
            time.sleep(0.02)
            sizes.append(self._log.stat().st_size)
        return self._log_tail()

    def kill(self) -> None:
        # The rank itself first, in case it has not formed its group yet.
        self._process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._process.join(_EXIT_SECONDS)
        self._connection.close()
        self._log.unlink(missing_ok=True)

    def _log_tail(self) -> str:
        return self._log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")


def _start_fork_server(settings: Settings) -> None:
    device_modules = ("torch", "torch_npu") if settings.device.emulated else ()
    megatron_modules = _PRELOADED_FOR_OURS if settings.impl == OURS and not settings.device.is_hardware else ()
    theirs = _PRELOADED_FOR_MINDSPEED if settings.against and not settings.device.is_hardware else ()
    forkserver.set_forkserver_preload([*device_modules, *_PRELOADED, *megatron_modules, *theirs])
    # Thread pools read this when they load, and do not survive a fork.
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore"):
        forkserver.ensure_running()
    _end_fork_server_at_exit()


@functools.cache
def _end_fork_server_at_exit() -> None:
    """Left to itself, the server would spend seconds unloading torch after this process has gone."""

    def end() -> None:
        if pid := forkserver._forkserver._forkserver_pid:  # type: ignore[attr-defined]
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    # A negative priority runs after multiprocessing has joined the server's children.
    util.Finalize(None, end, exitpriority=-1)
