"""Runs the user's training program, in processes apart from stock's, since MindSpeed patches Megatron on import.

A server imports torch once. It forks a leader for each set of flags, which imports MindSpeed and forks the ranks.
"""

import faulthandler
import gc
import json
import linecache
import multiprocessing
import os
import re
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from unittest import mock

from conformance.against import AgainstError, load, why_not_checked
from conformance.emulator import RefusedError
from conformance.job.against.launches import START, Task
from conformance.job.errors import JobError
from conformance.run.devices import Device
from conformance.system.lifetime import lead_group_until_parent_ends
from conformance.system.network import loopback_interface

# For an import, a start or a step. Each takes a few seconds, on a machine that is not busy.
HANG_SECONDS = 120
_LAUNCH_SECONDS = 8 * HANG_SECONDS
_OURS = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class Crash:
    error: str
    rank: int | None = None
    # The event and the step that the rank was in.
    event: str = START
    step: int = 0
    # The file and line of theirs that raised, and the code on the way there.
    line: str | None = None
    trace: str = ""
    # Whether that line is a `raise` or an `assert`.
    is_deliberate: bool = False
    # What we or this machine lack, if that is the cause.
    our_lack: str | None = None


class Program:
    def __init__(self, path: Path, device: Device, environment: Mapping[str, str], scratch: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._server = context.Process(target=_serve, args=(far_end, path, device, scratch))
        loopback = loopback_interface()
        settings = {
            **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "CUDA_DEVICE_MAX_CONNECTIONS"), "1"),
            "GLOO_SOCKET_IFNAME": loopback,
            "PYTHONWARNINGS": "ignore",
            # Megatron 0.12 pickles its arguments. These ranks read only checkpoints that they have just written.
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
        }
        with mock.patch.dict(os.environ, {**environment, **settings}, clear=True):
            self._server.start()
        far_end.close()
        self._log = scratch / "server.log"

    def run(self, task: Task, cards: Sequence[int]) -> Crash | None:
        with suppress(EOFError, ConnectionError):
            self._connection.send((task, cards))
            if self._connection.poll(_LAUNCH_SECONDS + 2 * HANG_SECONDS):
                crash: Crash | None = self._connection.recv()
                return crash
        raise JobError(f"the process that starts MindSpeed's ranks has stopped: {_tail(self._log)}")

    def close(self) -> None:
        self._server.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._server.pid or 0, signal.SIGKILL)
        self._server.join(HANG_SECONDS)


def mark(folder: Path, rank: int, event: str, step: int) -> None:
    """Says where a rank is, for when it dies there. It ends itself if it stays too long."""
    (folder / f"progress-{rank}").write_text(json.dumps([event, step]))
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=2)


def _serve(connection: Connection, path: Path, device: Device, scratch: Path) -> None:
    lead_group_until_parent_ends()
    os.chdir(scratch)
    _log_to(scratch / "server.log")
    # Imports leave little garbage, and looking for it would take a tenth of their time.
    gc.disable()
    # A real card's driver does not survive a fork.
    for module in () if device.is_hardware else ("torch", "torch._dynamo", *["torch_npu"] * device.emulated):
        import_module(module)
    context, leaders = multiprocessing.get_context("fork"), dict[tuple[str, ...], Connection]()
    while True:
        task, cards = connection.recv()
        if task.flags not in leaders:
            leaders[task.flags], far_end = context.Pipe()
            context.Process(target=_lead, args=(far_end, path, device)).start()
            far_end.close()
        try:
            leaders[task.flags].send((task, cards))
            connection.send(leaders[task.flags].recv())
        except (EOFError, ConnectionError):
            del leaders[task.flags]
            connection.send(_crash_of(task.folder, 0, "its import ended the process"))


def _lead(connection: Connection, path: Path, device: Device) -> None:
    task, cards = connection.recv()
    if not device.is_hardware:
        with _reporting(task.folder, 0):
            load(task.flags)
            runpy.run_path(str(path))
            import_module(f"{__package__}.ranks.observer")
        faulthandler.cancel_dump_traceback_later()
        gc.freeze()
    while True:
        connection.send(_launch(task, cards, path, device))
        task, cards = connection.recv()


def _launch(task: Task, cards: Sequence[int], path: Path, device: Device) -> Crash | None:
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(task, *place, path, device)) for place in enumerate(cards)]
    for process in ranks:
        process.start()
    running, deadline = list(ranks), time.monotonic() + _LAUNCH_SECONDS
    while running and not any(process.exitcode for process in ranks) and time.monotonic() < deadline:
        # A rank's own children may hold its sentinel open.
        wait([process.sentinel for process in running], 0.2)
        running = [process for process in running if process.exitcode is None]
    failed = {rank: process.exitcode for rank, process in enumerate(ranks) if process.exitcode}
    for process in running:
        process.kill()
        process.join(1)
    if not failed:
        return Crash(f"it did not end within {_LAUNCH_SECONDS} s") if running else None
    # The others only lost their peer. One that left no account was killed, or gave up waiting.
    accounts = {rank: task.folder / f"crash-{rank}" for rank in range(len(ranks))}
    times = {rank: path.stat().st_mtime_ns for rank, path in accounts.items() if path.exists() and path.stat().st_size}
    first = min({*failed, *times}, key=lambda rank: times.get(rank, 0))
    if failed.get(first) == -signal.SIGKILL:
        lack = f"rank {first} was killed from outside, perhaps for want of memory"
        return replace(_crash_of(task.folder, first, lack), our_lack=lack)
    return _crash_of(task.folder, first, f"it ended with status {failed.get(first)}")


def _rank(task: Task, rank: int, card: int, path: Path, device: Device) -> None:
    with _reporting(task.folder, rank):
        # Ranks outnumber cores, and a gloo thread that preempts the holder of its lock only spins.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        gc.enable()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(task.job.world_size), LOCAL_RANK=str(card))
        load(task.words)
        import_module(f"{__package__}.ranks.observer").run(task, path, device, card)
    os._exit(0)


@contextmanager
def _reporting(folder: Path, rank: int) -> Iterator[None]:
    _log_to(folder / f"log-{rank}")
    mark(folder, rank, START, 0)
    try:
        yield
    except BaseException as error:  # noqa: BLE001 - their code may raise anything, and argparse exits
        crash = _described(error, _tail(folder / f"log-{rank}"))
        (folder / f"crash-{rank}").write_text(json.dumps(asdict(crash)))
        traceback.print_exc()
        os._exit(1)


def _described(error: BaseException, last_words: str) -> Crash:
    raised = error.__cause__ if isinstance(error, AgainstError) and error.__cause__ else error
    steps = zip(traceback.extract_tb(raised.__traceback__), traceback.walk_tb(raised.__traceback__), strict=True)
    modules = [(frame, str(live.f_globals.get("__name__"))) for frame, (live, _) in steps]
    frames = [frame for frame, module in modules if not _is_library(module)] or [modules[-1][0]]
    last, is_exit = frames[-1], isinstance(error, SystemExit)
    text = last_words if is_exit else f"{type(error).__name__}: {error}"[:1000].strip()
    lack = why_not_checked(error)
    if not lack and isinstance(error, RefusedError):
        lack = f"the emulator refuses a call at the small job's sizes: {error}"
    elif not lack and isinstance(error, NotImplementedError) and "/conformance/emulator/" in traceback.format_exc():
        lack = f"the emulator cannot compute a call: {error}"
    elif not lack and last.filename.startswith(_OURS):
        lack = f"the check could not follow it: {text}"
    place = re.sub(r"^.*/(?=(mindspeed|mindspeed_llm|megatron)/)", "", last.filename)
    statement = linecache.getline(last.filename, last.lineno or 0).lstrip()
    return Crash(
        text,
        line=f"{place}:{last.lineno}",
        trace="\n".join(f"{frame.filename} {frame.name} {frame.line}" for frame in frames[-6:]),
        is_deliberate=is_exit or isinstance(error, AssertionError) or statement.startswith("raise "),
        our_lack=lack,
    )


def _is_library(module: str) -> bool:
    """An error in one is held against its caller. pretrain_gpt.py runs as `__main__`."""
    libraries = {*sys.stdlib_module_names, "torch", "torch_npu"} - {"__main__"}
    return module.partition(".")[0] in libraries or module.startswith(("conformance.emulator", "conformance.against"))


def _crash_of(folder: Path, rank: int, otherwise: str) -> Crash:
    account, progress, log = (folder / f"{name}-{rank}" for name in ("crash", "progress", "log"))
    event, step = json.loads(progress.read_text() or "[]") or (START, 0) if progress.exists() else (START, 0)
    if account.exists():
        return Crash(**{**json.loads(account.read_text()), "rank": rank, "event": event, "step": step})
    stack = log.read_text(errors="replace").rpartition("Timeout (")[2] if log.exists() else ""
    if waiting := re.search(r'File ".*/((?:mindspeed\w*|megatron)/.*)", line (\d+)', stack):
        return Crash(f"it hung for {HANG_SECONDS} s", rank, event, step, f"{waiting[1]}:{waiting[2]}", stack[:2000])
    return Crash(f"{otherwise}: {_tail(log)}", rank, event, step)


def _log_to(path: Path) -> None:
    with open(path, "ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def _tail(log: Path) -> str:
    sys.stderr.flush()
    return log.read_text(errors="replace").strip().rpartition("\n")[2][-1000:] if log.exists() else ""
