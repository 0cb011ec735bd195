"""Runs one function on several ranks, and turns a rank that raises, dies or hangs into one failure."""

import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from conformance.ranks.hosts import Hosts
from conformance.ranks.process import Rank
from conformance.ranks.worker import Reply, Task, World
from conformance.run import evidence, watchdog
from conformance.run.subject import Subject

Result = TypeVar("Result")

# Once a rank has failed, the others get this long to end by themselves.
GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.02


class RankFailure(AssertionError):
    """Some rank raised, died or hung. The message has each rank's traceback, the first to fail first."""


class RankHang(RankFailure):
    """No rank raised or died, and some did not answer in time."""


class RankPool:
    """Starts ranks as they are needed and keeps them. After a failure, none of them is trusted again."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self._ranks: list[Rank] = []
        self._environment: Mapping[str, str] = {}
        self._world: World | None = None

    def reserve(self, count: int) -> None:
        if not self.hosts.holds(count):
            self._kill_ranks()
            self.hosts.reserve(count)

    def run(
        self,
        size: int,
        subject: Subject,
        function: Callable[..., Result],
        arguments: tuple[Any, ...],
        seconds: float,
        environment: Mapping[str, str],
    ) -> list[Result]:
        try:
            task = pickle.dumps(Task(self._prepare(size, environment), subject, function, arguments))
            for rank in self._ranks[:size]:
                rank.send(task)
            replies = self._collect(size, seconds)
            for reply in replies.values():
                evidence.current().absorb(reply.gathered)
            if any(reply.failure for reply in replies.values()):
                raise RankFailure(self._describe(size, replies, "was still running"))
            reason = next(filter(None, (reply.not_run for reply in replies.values())), None)
            if len(replies) < size and reason:
                raise reason  # the others wait for that rank
            if len(replies) < size:
                raise RankHang(self._describe(size, replies, f"hung: no answer within {seconds:g} s"))
        except BaseException:
            self._kill_ranks()
            raise
        if reason:
            raise reason
        return [replies[index].result for index in range(size)]

    def close(self) -> None:
        """Ends the ranks and gives their cards back. The pool can be used again."""
        self._kill_ranks()
        self.hosts.release()

    def _prepare(self, size: int, environment: Mapping[str, str]) -> World:
        self.reserve(size)
        if environment != self._environment:
            self._kill_ranks()
            self._environment = environment
        while len(self._ranks) < size:
            self._ranks.append(self.hosts.start(len(self._ranks), environment))
        if self._world is None or self._world.size != size:
            self._world = self.hosts.new_world(size)
        return self._world

    def _collect(self, size: int, seconds: float) -> dict[int, Reply]:
        """The replies that came in time, in their order of arrival."""
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + seconds
        while len(replies) < size and time.monotonic() < deadline:
            for position, index in enumerate([index for index in range(size) if index not in replies]):
                if message := self._ranks[index].poll(0 if position else _POLL_SECONDS):
                    replies[index] = pickle.loads(message)
                    if replies[index].failure or replies[index].not_run:
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return replies

    def _describe(self, size: int, replies: dict[int, Reply], state: str) -> str:
        accounts = {index: reply.failure for index, reply in replies.items() if reply.failure}
        for index in range(size):
            if index not in accounts:
                accounts[index] = "finished" if index in replies else f"{state}:\n{self._ranks[index].stacks()}"
        return "\n".join(f"--- rank {index} of {size} {account.rstrip()}" for index, account in accounts.items())

    def _kill_ranks(self) -> None:
        self._world = None
        while self._ranks:
            self._ranks.pop().kill()


@dataclass(frozen=True)
class Ranks:
    """The `ranks` fixture: `size` processes whose default process group is ready, each on its own card."""

    pool: RankPool
    size: int
    subject: Subject
    environment: Mapping[str, str] = field(default_factory=dict)

    def run(self, function: Callable[..., Result], *arguments: Any, seconds: float | None = None) -> list[Result]:
        """Calls the module-level `function(subject, *arguments)` on every rank, and returns the results by rank.

        Arguments and results are pickled, so their tensors must be on the host. A rank that has not answered
        after `seconds`, by default the run's --timeout, has hung. A `SkipTest` on a rank is raised here again.
        """
        seconds = seconds or self.subject.settings.hang_seconds
        watchdog.allow(seconds)
        return self.pool.run(self.size, self.subject, function, arguments, seconds, self.environment)
