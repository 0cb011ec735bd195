"""Decodes a file as editors save it, and parses it with tree-sitter's bash grammar."""

import codecs
import os.path
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from conformance.job.errors import JobError

_BASH = Language(tree_sitter_bash.language())
_LARGEST_FILE = 1 << 20
_EXPANSIONS = ("expansion", "arithmetic_expansion", "command_substitution", "process_substitution")
# What web pages, word processors and Chinese keyboards put in place of spaces and quotes.
_LOOKALIKES = str.maketrans("\u00a0\u202f\u3000\u201c\u201d\u2018\u2019", "   \"\"''", "\ufeff\u200b\x1a")


@dataclass(frozen=True)
class Source:
    name: str
    data: bytes
    root: Node
    # By their first byte.
    expansions: dict[int, Node]

    @classmethod
    def parse(cls, name: str, text: str) -> "Source":
        data = text.encode(errors="replace")
        root = Parser(_BASH).parse(data).root_node
        return cls(name, data, root, {node.start_byte: node for node in _walk(root) if node.type in _EXPANSIONS})

    def text(self, node: Node) -> str:
        return self.data[node.start_byte : node.end_byte].decode()

    def place(self, node: Node) -> str:
        return self.place_of_byte(node.start_byte)

    def place_of_byte(self, at: int) -> str:
        line = self.data.count(b"\n", 0, at) + 1
        return f"{self.name}, line {line}"

    def first_error(self) -> Node | None:
        return next((node for node in _walk(self.root) if node.is_error or node.is_missing), None)


def field(node: Node, name: str) -> Node:
    child = node.child_by_field_name(name)
    if child is None:
        raise JobError(f"a {node.type.replace('_', ' ')} has no {name}")
    return child


def readable_source(path: Path) -> Source | None:
    try:
        source = Source.parse(str(path), read_text(path)) if os.path.isfile(path) else None
    except JobError:
        return None
    return None if source is None or source.first_error() else source


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise JobError(f"cannot read {path}: {error.strerror}") from None
    text = data.decode(_encoding(data), errors="replace")
    if len(data) > _LARGEST_FILE or "\0" in text:
        raise JobError(f"{path} is neither a launch script nor a file of flags: it is binary, or above 1 MB")
    return tidy(text)


def tidy(text: str) -> str:
    """Undoes what is invisible in an editor, but would change the meaning."""
    text = re.sub(r"\r+\n|\r", "\n", text).translate(_LOOKALIKES)
    # The only comment that a continued line can hold. The grammar cannot read it.
    text = re.sub(r"`#[^`\n]*`", "", text)
    return re.sub(r"\\[ \t]+$", r"\\", text, flags=re.MULTILINE).rstrip().removesuffix("\\") + "\n"


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data[:4].count(0) == 2:
        return "utf-16-le" if data[0] else "utf-16-be"
    # Flags are ASCII in every legacy encoding, so what these fail to decode lies in comments and paths.
    return next((name for name in ("utf-8", "cp1252") if _decodes(data, name)), "gb18030")


def _decodes(data: bytes, encoding: str) -> bool:
    return "\ufffd" not in data.decode(encoding, errors="replace")


def _walk(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.children)
