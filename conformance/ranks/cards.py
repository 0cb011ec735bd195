"""Leases cards, so that no two ranks share one, whichever worker or run they belong to."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

# Long enough for the tests ahead in the queue, each of which has its own limit.
_WAIT_SECONDS = 1800.0
_RETRY_SECONDS = 0.05


class CardLease:
    """Holds cards through lock files, which the system releases if the holder dies."""

    def __init__(self, prefix: Path, cards: Sequence[str], wait_seconds: float = _WAIT_SECONDS) -> None:
        self._queue = _lock(prefix, "queue")
        self._locks = [_lock(prefix, card) for card in cards]
        self._wait_seconds = wait_seconds
        # Indices among the visible cards, as torch numbers them.
        self.held: list[int] = []

    @staticmethod
    def machine_prefix(kind: str) -> Path:
        return Path(tempfile.gettempdir(), f"mindspeed-verify-{kind}")

    def acquire(self, count: int) -> None:
        """Gives back what it holds, then waits for `count` cards. Only the queue's head collects, so none starves."""
        if count > len(self._locks):
            raise ValueError(f"count is {count}, but only {len(self._locks)} cards are visible")
        self.release()
        rounds = max(1, round(self._wait_seconds / _RETRY_SECONDS / len(self._locks)))
        with self._queue.acquire(timeout=self._wait_seconds):
            for patience in [0.0, *[_RETRY_SECONDS] * rounds]:
                for index, lock in enumerate(self._locks):
                    if index not in self.held and _try(lock, patience):
                        self.held.append(index)
                    if len(self.held) == count:
                        self.held.sort()
                        return
        self.release()
        raise TimeoutError(f"{count} cards did not come free within {self._wait_seconds:g} s: another run holds them")

    def release(self) -> None:
        while self.held:
            self._locks[self.held.pop()].release()


def _lock(prefix: Path, name: str) -> BaseFileLock:
    # Open to every user, since they share the cards.
    return FileLock(f"{prefix}-{name.replace('/', '_')}.lock", mode=0o666, thread_local=False)


def _try(lock: BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True
