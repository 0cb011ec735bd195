"""Marks for values that only a running shell could know. They travel inside strings, and survive word splitting."""

import json
import re
from collections.abc import Callable

# No script, argument or variable can hold a NUL, and hex digits mean nothing to a shell.
MARK = "\0[0-9a-f]*z"


def mark(text: str, where: str, guess: str | None = None) -> str:
    return f"\0{json.dumps([shown(text)[:200], where, guess]).encode().hex()}z"


def _field(found: str, index: int) -> str:
    field: str | None = json.loads(bytes.fromhex(found[1:-1]))[index]
    return "\0" if field is None else field


def is_resolved(value: str) -> bool:
    return "\0" not in value


def is_only_marks(value: str) -> bool:
    """Such a word may stand for several, or for none."""
    return bool(re.fullmatch(f"({MARK})+", value))


def shown(value: str) -> str:
    """The value for a message, with the script's own text in place of each mark."""
    return re.sub(MARK, lambda found: _field(found[0], 0), value)


def place(value: str) -> str:
    """The file and line that left the first mark, as `FILE, line N`."""
    return _field(re.findall(MARK, value)[0], 1)


def assumed(value: str) -> str | None:
    """The value had nothing unread changed it, and had each open branch gone one way. None if even that is unknown."""
    guess = re.sub(MARK, lambda found: _field(found[0], 2), value)
    return guess if is_resolved(guess) else None


def doubted(value: str, text: str, where: str) -> str:
    """Marks each word of a value, so that it still splits as it did."""
    marked = re.sub(f"({MARK})|[^ \t\n\0]+", lambda found: found[1] or mark(text, where, found[0]), value)
    return mark(text, where, "") + marked if is_resolved(marked) else marked


def derived(text: str, where: str, function: Callable[..., str | None], *values: str) -> str:
    """A function of values, in doubt if any of them is. It returns None for what is outside the subset."""
    guesses = [assumed(value) for value in values]
    result = None if None in guesses else function(*guesses)
    origin = next((place(value) for value in values if not is_resolved(value)), None)
    if result is None:
        return mark(text, origin or where)
    return doubted(result, text, origin) if origin else result
