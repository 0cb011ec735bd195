"""A script's variables. Each holds a list: a plain one has a single element."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from conformance.job.errors import JobError
from conformance.job.shell.unresolved import unknown, unset, without_unset

_LONGEST_VALUE = 1 << 18

Values = dict[str, list[str] | None]


class Variables:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.values: Values = {}
        self._environment = environment
        self.read_from_environment: set[str] = set()
        # The places where a comment was left out of a value.
        self.commented: list[str] = []
        # For each function that is running, what its local variables hide.
        self._hidden: list[Values] = []

    def get(self, name: str) -> list[str] | None:
        if name.isdecimal() and name != "0":
            return (self.values.get("@") or [])[int(name) - 1 : int(name)] or None
        if name in ("@", "*", "#"):
            arguments = self.values.get("@") or []
            return [str(len(arguments))] if name == "#" else arguments
        if name in self.values:
            return self.values[name]
        if name in ("?", "$", "!", "-", "RANDOM"):
            return [unknown(f"${name}")]
        if name in self._environment:
            self.read_from_environment.add(name)
        return self._inherited(name)

    def text(self, name: str) -> str:
        values = self.get(name)
        return values[0] if values else unset(name)

    def set(self, name: str, values: list[str] | None) -> None:
        if sum(len(value) + 1 for value in values or ()) > _LONGEST_VALUE:
            raise JobError(f"${name} grows beyond {_LONGEST_VALUE} characters")
        self.values[name] = values

    @contextmanager
    def inside_function(self, arguments: list[str]) -> Iterator[None]:
        self._hidden.append({})
        self.make_local("@")
        self.set("@", arguments)
        try:
            yield
        finally:
            self.values.update(self._hidden.pop())

    def make_local(self, name: str) -> None:
        if self._hidden:
            self._hidden[-1].setdefault(name, self.values.get(name, self._inherited(name)))

    def _inherited(self, name: str) -> list[str] | None:
        return [self._environment[name]] if name in self._environment else None

    def merge(self, other: Mapping[str, list[str] | None], doubt: str) -> None:
        """Keeps what two branches agree on. Where they differ after some common words, the rest is unknown."""
        for name in self.values.keys() | other.keys():
            ours, theirs = self.values.get(name), other.get(name)
            if ours != theirs:
                mark = unknown(f"${name}, which depends on {doubt}")
                if max(len(ours or ()), len(theirs or ())) > 1:
                    self.values[name] = _common_words(ours or [], theirs or [], mark)
                else:
                    words = [without_unset("".join(values or ())).split() for values in (ours, theirs)]
                    self.values[name] = [" ".join(_common_words(words[0], words[1], mark))]


def _common_words(ours: list[str], theirs: list[str], mark: str) -> list[str]:
    def shared(first: list[str], second: list[str]) -> list[str]:
        pairs = list(zip(first, second, strict=False))
        return first[: next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))]

    head = shared(ours, theirs)
    tail = shared(ours[len(head) :][::-1], theirs[len(head) :][::-1])[::-1]
    # A value without its flag would mean nothing.
    start = next((index for index, word in enumerate(tail) if word.startswith("--")), len(tail))
    return [*head, mark, *tail[start:]]
