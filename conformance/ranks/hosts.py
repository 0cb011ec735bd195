"""Where ranks come from: this machine, unless the gate was launched across several."""

import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from conformance.ranks.cards import CardLease
from conformance.ranks.process import Rank, RankProcess
from conformance.ranks.worker import World
from conformance.run.settings import MOST_RANKS, Settings
from conformance.system.network import loopback_interface


class Hosts(Protocol):
    @property
    def capacity(self) -> int:
        """The most ranks that fit."""

    def holds(self, count: int) -> bool:
        """Whether there are cards for `count` ranks without a new `reserve`."""

    def reserve(self, count: int) -> None:
        """Swaps the cards held for `count` of them. No rank may be running."""

    def card(self, rank: int) -> int: ...

    def start(self, rank: int, environment: Mapping[str, str]) -> Rank: ...

    def new_world(self, size: int) -> World: ...

    def release(self) -> None: ...


class ThisHost:
    """Ranks meet in a file and talk over loopback, so no port is fixed and parallel workers cannot collide."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        device = settings.device
        # Every process has emulated cards of its own, so those are not contested.
        prefix = CardLease.machine_prefix(device.kind) if device.is_hardware else Path(self._folder.name, "card")
        self._lease = CardLease(prefix, device.cards) if device.cards else None

    @property
    def capacity(self) -> int:
        return len(self._settings.device.cards) or MOST_RANKS

    def holds(self, count: int) -> bool:
        return self._lease is None or len(self._lease.held) >= count

    def reserve(self, count: int) -> None:
        if self._lease:
            self._lease.acquire(count if self._settings.device.is_hardware else self.capacity)

    def card(self, rank: int) -> int:
        return self._lease.held[rank] if self._lease else rank

    def start(self, rank: int, environment: Mapping[str, str]) -> Rank:
        loopback = loopback_interface()
        interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
        return RankProcess(self._settings, rank, self.card(rank), {**environment, **interfaces})

    def new_world(self, size: int) -> World:
        return World(size, str(Path(self._folder.name, uuid.uuid4().hex)))

    def release(self) -> None:
        if self._lease:
            self._lease.release()
