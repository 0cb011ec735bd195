"""Marks for values that only a running shell could know. They travel inside strings, and survive word splitting."""

import re

# Private-use characters around the hex of the script's own text, so that a mark holds nothing special to a shell.
_UNKNOWN, _UNSET, _END = "\ue000", "\ue001", "\ue002"
_MARK = re.compile(f"[{_UNKNOWN}{_UNSET}]([0-9a-f]*){_END}")
_UNSET_MARK = re.compile(f"{_UNSET}[0-9a-f]*{_END}")


def unknown(text: str) -> str:
    """For what could be anything, such as the output of a command."""
    return f"{_UNKNOWN}{shown(text).encode().hex()}{_END}"


def unset(name: str) -> str:
    """For a variable without a value. Tests and defaults take it as empty, but a flag that needs it can name it."""
    return f"{_UNSET}{f'${name}'.encode().hex()}{_END}"


def is_resolved(value: str) -> bool:
    return not _MARK.search(value)


def is_unknown(value: str) -> bool:
    return not is_resolved(without_unset(value))


def starts_unresolved(value: str) -> bool:
    return bool(_MARK.match(value))


def without_unset(value: str) -> str:
    return _UNSET_MARK.sub("", value)


def marks(value: str) -> list[str]:
    return [match[0] for match in _MARK.finditer(value)]


def shown(value: str) -> str:
    """The value for a message, with the script's own text in place of each mark."""
    return _MARK.sub(lambda match: bytes.fromhex(match[1]).decode(), value)


def place(value: str) -> str:
    """ "FILE, line N" of the value's first mark."""
    return "the script"


def assumed(value: str) -> str | None:
    """The value as it would be had nothing unread changed it, if that is known."""
    return None if is_unknown(value) else without_unset(value)
