"""Shows each rank the others' suspects, through the key-value store of the default process group.

No collective is used, so no rank can hang, whichever of them watch, ask or die.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from itertools import count
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from conformance.live.nonfinite.suspects import Nonfinite, Position, Standing, Suspect, When
from conformance.locate import Phase

# The store counts the ranks that have judged each of the last so many steps.
_COUNTED_STEPS = 64


class Board:
    def __init__(self) -> None:
        self.own: list[Suspect] = []
        # The last step of which this rank has nothing more to tell.
        self.judged = When(False, 0)
        self.has_failed = False
        self._everyones: list[Suspect] = []
        self._store: Any = None

    def join(self) -> None:
        """Watching may begin before the process group does."""
        if self._store is None and not self.has_failed and dist.is_initialized() and dist.get_world_size() > 1:
            with self._asking():
                store = dist.distributed_c10d._get_default_store()
                # A launcher's store outlives the workers that it restarts, and any store outlives a watch.
                restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
                prefixes = (f"conformance.watch/{restart}/nonfinite/{number}" for number in count())
                self._store = PrefixStore(next(x for x in prefixes if not store.check([f"{x}/ended"])), store)
                self._store.append("suspects", "\n")
                self._store.add("ranks", 1)

    def post(self, suspect: Suspect) -> None:
        self.own.append(suspect)
        if self._store is not None:
            with self._asking():
                self._store.append("suspects", json.dumps([*suspect[:3], astuple(suspect.found)]) + "\n")

    def has_judged(self, when: When) -> None:
        if when <= self.judged:
            return
        self.judged = when
        if self._store is not None:
            with self._asking():
                if self._store.add(_key(when), 1) == 1 and when.step > _COUNTED_STEPS:
                    self._store.delete_key(_key(when._replace(step=when.step - _COUNTED_STEPS)))

    def others_have_judged(self, when: When) -> bool:
        is_counted = when.is_training == self.judged.is_training and when.step > self.judged.step - _COUNTED_STEPS
        if self._store is not None and when.step and (is_counted or when > self.judged):
            with self._asking():
                return bool(self._store.add(_key(when), 0) + (when > self.judged) >= self._store.add("ranks", 0))
        return True

    def suspects(self) -> list[Suspect]:
        if self._store is not None:
            with self._asking():
                self._everyones = [_suspect(line) for line in self._store.get("suspects").splitlines() if line]
        return self._everyones + self.own

    def end(self) -> None:
        """A later watch gets a board of its own. This one can still be read."""
        if self._store is not None:
            with self._asking():
                self._store.set("ended", "")

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """The store may have died with its rank."""
        try:
            yield
        except RuntimeError:
            self._store, self.has_failed = None, True


def _key(when: When) -> str:
    return f"judged/{when.is_training}/{when.step}"


def _suspect(line: bytes) -> Suspect:
    when, (phase, *position), standing, found = json.loads(line)
    return Suspect(When(*when), Position(Phase(phase), *position), Standing(standing), Nonfinite(*found))
