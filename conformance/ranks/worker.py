"""What runs inside a rank's process: it joins a world, and serves one task after another."""

import faulthandler
import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any
from unittest import SkipTest

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from conformance.run import cuda, evidence
from conformance.run.subject import Subject
from conformance.system.lifetime import lead_group_until_parent_ends

DUMP_STACKS = signal.SIGUSR1
# Longer than any task's limit, so that a hang is reported by the pool, with every rank's stack.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    """A default process group. Its ranks meet in the file `name`, or under that prefix in the store at `address`."""

    size: int
    name: str
    address: tuple[str, int] | None = None

    def store(self) -> Store:
        if self.address is None:
            return FileStore(self.name, self.size)
        return PrefixStore(self.name, TCPStore(*self.address, timeout=_COLLECTIVE_TIMEOUT))


@dataclass(frozen=True)
class Task:
    world: World
    subject: Subject
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Reply:
    result: Any = None
    failure: str | None = None
    # Why the task cannot run here, if it raised SkipTest.
    not_run: SkipTest | None = None
    gathered: evidence.Evidence = field(default_factory=evidence.Evidence)


_world: World | None = None
_at_world_end: list[Callable[[], None]] = []


def at_world_end(forget: Callable[[], None]) -> None:
    """Calls `forget` once, before this rank's process groups are destroyed. For whoever keeps groups between tasks."""
    _at_world_end.append(forget)


def serve(rank: int, card: int, connection: Connection, log_path: str, environment: Mapping[str, str]) -> None:
    # A group of its own, so that what a task starts (Megatron's checkpoint writer) ends with the rank.
    lead_group_until_parent_ends()
    os.environ.update(environment)
    _log_to(log_path)
    torch.set_num_threads(1)
    # Ranks outnumber cores. A gloo thread that preempts the holder of its lock only spins; a batch thread waits.
    with suppress(AttributeError, OSError):  # macOS and some sandboxes have no such policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Keeps the collector off the pages shared with the other ranks.
    gc.freeze()
    while True:
        connection.send_bytes(_perform(rank, card, connection.recv_bytes()))


def _perform(rank: int, card: int, message: bytes) -> bytes:
    try:
        task: Task = pickle.loads(message)
        _join(task, rank, card)
        with task.subject.kernels():
            result = task.function(task.subject, *task.arguments)
        return pickle.dumps(Reply(result, gathered=evidence.take()))
    except SkipTest as reason:
        return pickle.dumps(Reply(not_run=reason, gathered=evidence.take()))
    except BaseException:  # noqa: BLE001 - the driver raises it; pytest.fail and sys.exit are no Exceptions
        return pickle.dumps(Reply(failure=f"raised:\n{traceback.format_exc()}", gathered=evidence.take()))
    finally:
        sys.stdout.flush()


def _join(task: Task, rank: int, card: int) -> None:
    global _world
    if _world == task.world:
        return
    if _world is not None:
        while _at_world_end:
            _at_world_end.pop()()
        dist.destroy_process_group()
    device = task.subject.settings.device
    if device.kind == "npu":
        import torch_npu  # noqa: F401 - registers the device and hccl
    if device.kind != "cpu":
        getattr(torch, device.kind).set_device(card)
    if device.kind == "cuda":
        cuda.prepare(trains=True)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(task.world.size), LOCAL_RANK=str(card))
    dist.init_process_group(
        device.collective_backend,
        store=task.world.store(),
        rank=rank,
        world_size=task.world.size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    _world = task.world


def _log_to(path: str) -> None:
    with open(path, "ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    faulthandler.enable(2)
    faulthandler.register(DUMP_STACKS, 2)
