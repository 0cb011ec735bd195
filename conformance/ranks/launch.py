"""The gate under torchrun. Each launched process is an agent for one rank, and the first also runs pytest.

Agents and pytest talk through the launch's store, so no other port is opened. An agent outlives its rank, which is
how a rank that hangs on another host is still reported, ended and replaced.
"""

from __future__ import annotations

import ipaddress
import itertools
import os
import pickle
import socket
import traceback
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from conformance.ranks.cards import CardLease
from conformance.ranks.process import Rank, RankProcess
from conformance.ranks.worker import World
from conformance.run.devices import Device
from conformance.run.settings import Settings

_ANSWER_TIMEOUT = timedelta(minutes=5)
# An agent is idle while single-rank contracts run. If the first host dies, the store closes long before this.
_IDLE_TIMEOUT = timedelta(hours=24)
# The store refuses values above 8 MB.
_PIECE_BYTES = 4 << 20


def run_launched(device: Device, drive: Callable[[], int]) -> int:
    """Serves this process's rank until `drive`, which runs on the first process only, gives everyone its status."""
    index = int(os.environ["RANK"])
    hosting = index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    agent = _Agent(_Mailbox(index, _connect(_IDLE_TIMEOUT, hosting)), device)
    if index:
        return agent.serve()
    status = 2
    with ThreadPoolExecutor(1) as background:
        background.submit(agent.serve)
        try:
            status = drive()
        finally:
            for mailbox in _mailboxes():
                mailbox.call("finish", status)
    return status


class LaunchedHosts:
    """The pool's view of the agents. Neighbouring ranks lie on different hosts, so that small layouts cross too."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._agents = sorted(_mailboxes(), key=lambda mailbox: mailbox.call("local_rank"))

    @property
    def capacity(self) -> int:
        return len(self._agents)

    def holds(self, count: int) -> bool:
        return True

    def reserve(self, count: int) -> None:
        """Agents keep their cards for the whole launch."""

    def release(self) -> None:
        """Agents keep their cards for the whole launch."""

    def card(self, rank: int) -> int:
        return int(self._agents[rank].call("card"))

    def start(self, rank: int, environment: Mapping[str, str]) -> Rank:
        self._agents[rank].call("start", self._settings, rank, environment)
        return _RemoteRank(self._agents[rank])

    def new_world(self, size: int) -> World:
        return World(size, uuid.uuid4().hex, _address())


class _RemoteRank:
    def __init__(self, mailbox: _Mailbox) -> None:
        self._mailbox = mailbox

    def send(self, task: bytes) -> None:
        self._mailbox.call("rank", "send", task)

    def poll(self, seconds: float) -> bytes | None:
        reply: bytes | None = self._mailbox.call("rank", "poll", seconds)
        return reply

    def stacks(self) -> str:
        return str(self._mailbox.call("rank", "stacks"))

    def kill(self) -> None:
        self._mailbox.call("kill")


class _Agent:
    def __init__(self, mailbox: _Mailbox, device: Device) -> None:
        self._mailbox = mailbox
        self._process: RankProcess | None = None
        self._card = self.local_rank() % max(len(device.cards), 1)
        if device.is_hardware:
            self._lease = CardLease(CardLease.machine_prefix(device.kind), device.cards)
            self._lease.acquire(1)
            self._card = self._lease.held[0]

    def serve(self) -> int:
        for number in itertools.count(1):
            method, arguments = self._mailbox.take(f"call/{number}")
            answer: tuple[Any, str | None]
            try:
                answer = (getattr(self, method)(*arguments), None)
            except Exception:  # noqa: BLE001 - the caller raises it
                answer = (None, f"on {socket.gethostname()}: {traceback.format_exc()}")
            self._mailbox.put(f"answer/{number}", answer)
            if method == "finish":
                break
        return int(arguments[0])

    def local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"])

    def card(self) -> int:
        return self._card

    def start(self, settings: Settings, rank: int, environment: Mapping[str, str]) -> None:
        self.kill()  # one is left if the pytest worker crashed
        self._process = RankProcess(settings, rank, self._card, environment)

    def rank(self, method: str, *arguments: Any) -> Any:
        return getattr(self._process, method)(*arguments)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        self._process = None

    def finish(self, status: int) -> None:
        self.kill()


class _Mailbox:
    """One agent's numbered calls and answers."""

    def __init__(self, index: int, store: Store) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = PrefixStore(f"mindspeed-verify/{attempt}/{index}", store)

    def call(self, method: str, *arguments: Any) -> Any:
        number = self._store.add("calls", 1)
        self.put(f"call/{number}", (method, arguments))
        result, failure = self.take(f"answer/{number}")
        if failure:
            raise RuntimeError(f"an agent failed {failure}")
        return result

    def put(self, key: str, value: object) -> None:
        data = pickle.dumps(value)
        starts = range(0, len(data), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            self._store.set(f"{key}/{piece}", data[start : start + _PIECE_BYTES])  # type: ignore[arg-type]
        self._store.set(key, str(len(starts)))

    def take(self, key: str) -> Any:
        return pickle.loads(b"".join(self._pop(f"{key}/{piece}") for piece in range(int(self._pop(key)))))

    def _pop(self, key: str) -> bytes:
        value = self._store.get(key)
        self._store.delete_key(key)
        return value


def _mailboxes() -> list[_Mailbox]:
    store = _connect(_ANSWER_TIMEOUT)
    return [_Mailbox(index, store) for index in range(int(os.environ["WORLD_SIZE"]))]


def _address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _connect(timeout: timedelta, hosting: bool = False) -> Store:
    host, port = _address()
    listener = None
    # Left alone, the store would listen on every interface.
    if hosting and (host == "localhost" or _is_loopback_address(host)):
        listener = socket.create_server((host, port)).detach()
    store = TCPStore(
        host, port, is_master=hosting, timeout=_ANSWER_TIMEOUT, wait_for_workers=False, master_listen_fd=listener
    )
    store.set_timeout(timeout)
    return store


def _is_loopback_address(host: str) -> bool:
    return host.replace(".", "").isdecimal() and ipaddress.ip_address(host).is_loopback
