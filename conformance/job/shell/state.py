"""What a shell remembers. Both ways of an open branch are followed, and what differs afterwards is in doubt."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

from conformance.job.errors import JobError
from conformance.job.shell.unresolved import assumed, doubted, is_resolved, mark, place

TRUE, FALSE = "0", "1"
# Kept among the variables, so that branches and subshells treat them alike. So are functions and `set` options.
STATUS, OUTPUT, FOLDER, UNREAD = "(status)", "(output)", "(folder)", "(unread)"
_MOST_STEPS, _CHARACTERS_A_STEP = 50_000, 200
_BASHS_OWN = re.compile(
    r"[?$!_-]|BASH(?!_SOURCE$)(_.*|PID|OPTS)?|S?RANDOM|SECONDS|EPOCH.*TIME|EPOCHSECONDS|LINENO|HOSTNAME|(HOST|OS|MACH)TYPE"
    r"|E?UID|PPID|GROUPS|SHLVL|SHELL(OPTS)?|FUNCNAME|PIPESTATUS|OPT(ARG|IND|ERR)|REPLY|MAPFILE|OLDPWD|DIRSTACK|PS4"
)

# A plain variable is a list of one element. The innermost function's scope is the last.
Scopes = list[dict[str, list[str] | None]]


def status(succeeded: object) -> str:
    return TRUE if succeeded else FALSE


class Leaving(Exception):
    """By `exit`, `return`, `break` or `continue`; the arguments are that keyword and a sentence on why."""


class State:
    def __init__(self, path: str, environment: Mapping[str, str]) -> None:
        self._inherited = {name: [value] for name, value in environment.items()}
        own = {"0": path, "BASH_SOURCE": path, "IFS": " \t\n", "PWD": str(Path.cwd()), FOLDER: str(Path.cwd())}
        self.scopes: Scopes = [{**self._inherited, **{name: [value] for name, value in own.items()}, "@": []}]
        self.place = f"{path}, line 1"
        self.read_from_environment: set[str] = set()
        # The options of `declare`, by variable.
        self.attributes = dict.fromkeys(("UID", "EUID", "PPID"), "r")
        self.unresolved: list[str] = []
        self.notes: list[str] = []
        # For each open block, its keyword and the states in which it may have been left.
        self._blocks: list[tuple[str, list[tuple[Scopes, str]]]] = []
        self._steps = 0

    def spend(self, characters: int = 0) -> None:
        self._steps += 1 + characters // _CHARACTERS_A_STEP
        if self._steps > _MOST_STEPS:
            raise JobError(f"{self.place}: gave up after {_MOST_STEPS} steps, on too many commands or too long values")

    def give_up(self, what: str) -> None:
        """For what may change any later command, in a way that no mark follows."""
        self.unresolved.append(f"{self.place}: {what} is not followed, and could change the flags")

    def scope_of(self, name: str) -> dict[str, list[str] | None]:
        return next((scope for scope in reversed(self.scopes) if name in scope), self.scopes[0])

    def get(self, name: str) -> list[str] | None:
        if _BASHS_OWN.fullmatch(name):
            return [mark(f"${name}", self.place)]
        if name.isidentifier() and name not in self.scope_of(name) and (unread := self.text(UNREAD)):
            return [mark(f"${name}", place(unread), "")]
        values = self.scope_of(name).get(name)
        if values and values is self._inherited.get(name):
            self.read_from_environment.add(name)
        return values

    def text(self, name: str) -> str:
        return (self.get(name) or [""])[0]

    def missing(self, name: str) -> list[str]:
        """The value of a variable that is not set. A script's arguments cannot be given, so they count as unknown."""
        if self.text("-u") != TRUE:
            return []
        if not name.isdigit():
            raise Leaving("exit", f"{self.place}: ${name} is not set, so `set -u` ends the script")
        self.notes.append(f"{self.place}: the script needs an argument, ${name}")
        return [mark(f"${name}", self.place)]

    def set(self, name: str, values: list[str] | None) -> None:
        self.spend(sum(len(value) + 10 for value in values or ()))
        attributes = self.attributes.get(name, "")
        if "r" in attributes or ("i" in attributes and not re.fullmatch("0|[1-9][0-9]{0,17}", " ".join(values or ()))):
            self.give_up(f"changing {name}, which is declared read-only or an integer,")
        elif attributes.strip("i"):
            values = [mark(f"${name}", self.place)]
        self.scope_of(name)[name] = values

    def doubt_all(self) -> None:
        """After code that was not read, and may have set any variable."""
        for scope in self.scopes:
            for name, values in scope.items():
                if name in ("@", FOLDER) or (name.isidentifier() and name not in ("IFS", "BASH_SOURCE")):
                    self.spend(sum(map(len, values or ())))
                    scope[name] = [doubted(value, f"${name}", self.place) for value in values or [""]]
        for name in (UNREAD, STATUS):
            self.set(name, [mark("unread code", self.place)])

    def copy(self) -> Scopes:
        self.spend(sum(map(len, self.scopes)))
        return [dict(scope) for scope in self.scopes]

    @contextmanager
    def scope(self, values: dict[str, list[str] | None]) -> Iterator[None]:
        depth = len(self.scopes)
        self.scopes.append(values)
        try:
            yield
        finally:
            del self.scopes[depth:]

    @contextmanager
    def left_by(self, keyword: str) -> Iterator[None]:
        self._blocks.append((keyword, []))
        try:
            yield
        except Leaving as leaving:
            if leaving.args[0] != keyword:
                raise
        finally:
            for scopes, where in self._blocks.pop()[1]:
                self._merge(scopes, where)

    def can_leave(self, keyword: str) -> bool:
        """No way out reaches past a function or a subshell."""
        inner = next((name for name, _ in reversed(self._blocks) if name in (keyword, "return", "exit")), None)
        return keyword in (inner, "exit")

    def branch(self, then: Callable[[], object], otherwise: Callable[[], object] = lambda: None) -> None:
        """On the last status. If that is in doubt, the values of its likelier way are the assumed ones."""
        status = self.text(STATUS) or TRUE
        ways = [then, otherwise] if assumed(status) in (TRUE, None) else [otherwise, then]
        if is_resolved(status):
            ways[0]()
            return
        where, before, going_on, left = place(status) if assumed(status) else self.place, self.scopes, [], []
        for way in ways:
            self.scopes = before
            self.scopes = self.copy()
            try:
                way()
                going_on.append(self.scopes)
            except Leaving as leaving:
                left.append((leaving, self.scopes))
        left.sort(key=lambda way: ("exit", "return", "break", "continue").index(way[0].args[0]))
        last = None if going_on else left.pop()
        for way_out, scopes in left:
            next((states for name, states in self._blocks[::-1] if name == way_out.args[0]), []).append((scopes, where))
        self.scopes = last[1] if last else going_on[0]
        if last:
            raise last[0]
        for scopes in going_on[1:]:
            self._merge(scopes, where)

    def _merge(self, other: Scopes, where: str) -> None:
        for depth, (ours, theirs) in enumerate(zip(self.scopes, other, strict=False)):
            for name in ours.keys() | theirs.keys():
                if depth and (name in ours) != (name in theirs) and (outer := self.scopes[0].get(name)):
                    self.scopes[0][name] = [doubted(value, f"${name}", where) for value in outer]
                if ours.get(name, 0) != theirs.get(name, 0):
                    pairs = list(zip_longest(ours.get(name) or [], theirs.get(name) or [])) or [(None, None)]
                    ours[name] = merged = [_merged(*pair, f"${name}", where) for pair in pairs]
                    self.spend(sum(map(len, merged)))


def _merged(ours: str | None, theirs: str | None, text: str, where: str) -> str:
    """Word by word, so that a flag that only one way adds leaves a mark of its own."""
    pairs = zip_longest(*(re.split("([ \t\n]+)", value or "") for value in (ours, theirs)), fillvalue="")
    value = "".join(a or b if a == b or (a + b).isspace() else doubted(a, text, where) for a, b in pairs)
    return doubted(value, text, where) if is_resolved(value) and (ours != theirs or ours is None) else value
