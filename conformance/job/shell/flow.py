"""Branches and early ways out. Where a condition cannot be known, what differs between the ways becomes unknown."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from conformance.job.shell.variables import Values, Variables

Outcome = bool | None


class _Leaving(Exception):
    def __init__(self, keyword: str) -> None:
        self.keyword = keyword


class Flow:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        # By keyword, for each open block: the variables wherever it may have been left, and on what that depends.
        self._blocks: defaultdict[str, list[list[tuple[Values, str]]]] = defaultdict(list)
        # Whether the innermost branch is one whose condition cannot be known.
        self.in_doubt = False

    @contextmanager
    def left_by(self, keyword: str) -> Iterator[None]:
        """A block that `exit`, `return`, `break` or `continue` ends."""
        self._blocks[keyword].append([])
        try:
            yield
        except _Leaving as leaving:
            if leaving.keyword != keyword:
                raise
        finally:
            for values, doubt in self._blocks[keyword].pop():
                self._variables.merge(values, doubt)

    def leave(self, keyword: str) -> None:
        if self._blocks[keyword]:
            raise _Leaving(keyword)

    def branch(
        self, outcome: Outcome, place: str, then: Callable[[], object], otherwise: Callable[[], object] = lambda: None
    ) -> None:
        outer, self.in_doubt = self.in_doubt, outcome is None
        try:
            if outcome is None:
                self._follow_both(f"the condition at {place}", then, otherwise)
            else:
                then() if outcome else otherwise()
        finally:
            self.in_doubt = outer

    def _follow_both(self, doubt: str, *ways: Callable[[], object]) -> None:
        before, going_on, left = self._variables.values, [], []
        for way in ways:
            self._variables.values = dict(before)
            try:
                way()
                going_on.append(self._variables.values)
            except _Leaving as leaving:
                left.append(leaving)
                self._blocks[leaving.keyword][-1].append((self._variables.values, doubt))
        if not going_on:
            raise min(left, key=lambda leaving: ("continue", "break", "return", "exit").index(leaving.keyword))
        self._variables.values = going_on.pop()
        for values in going_on:
            self._variables.merge(values, doubt)
