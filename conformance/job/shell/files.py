"""Reads a script or a file of flags, and names what an editor or a web page left in it that bash would misread."""

import codecs
import re
from collections.abc import Mapping
from itertools import product
from pathlib import Path

from conformance.job.errors import JobError

_LARGEST_FILE = 1 << 18
_INVISIBLE = "[\xa0\u202f\u3000\u200b\ufeff]"
# How a damaged word starts, and the cause.
_DAMAGE = {
    r".*[ \t]\Z|\\\Z": "a backslash continues no line if a space follows it, or between single quotes",
    "#": "a # between quotes starts no comment, and reaches the command",
    "-?[\u2010-\u2015\u2212]+-?[a-z]": "a long dash stands where a flag needs two hyphens",
    r"[\u2018\u201c]|.*[\u2019\u201d]\Z": "curly quotes are no quotes to a shell",
    rf"(-.*|[0-9.]*){_INVISIBLE}|.*{_INVISIBLE}(--|\Z)": "an invisible character stands where a space should",
}


def holds_only_flags(text: str) -> bool:
    first = next((line.strip() for line in text.splitlines() if line.strip()[:1] not in ("", "#", "\\")), "")
    return first.lstrip("\"'").startswith("-")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise JobError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _LARGEST_FILE:
        raise JobError(f"{path} is above {_LARGEST_FILE >> 10} KB, too large for a launch script or a file of flags")
    # Bytes that are not UTF-8 mean nothing to bash either.
    text = data.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise JobError(f"{path}, line 1: the file is UTF-16 or binary; save it as UTF-8")
    if holds_only_flags(text):
        return text.replace("\r\n", "\n")
    if data.startswith(codecs.BOM_UTF8):
        raise JobError(f"{path}, line 1: bash takes the byte-order mark for a command; save it as UTF-8 without one")
    if "\r" in text:
        line = text.count("\n", 0, text.index("\r")) + 1
        raise JobError(f"{path}, line {line}: bash takes the carriage return of CRLF for part of a word; run dos2unix")
    return text


def refuse_damage(words: list[str], oddities: Mapping[str, str]) -> None:
    """`oddities` gives the place of each suspect piece of text, and lacks those that were quoted on purpose."""
    for word, (looks, cause) in product(words, _DAMAGE.items()):
        if re.match(looks, word) and (places := [at for text, at in oddities.items() if text in word or word in text]):
            raise JobError(f"{places[-1]}: {cause}")
