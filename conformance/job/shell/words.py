"""Turns a stretch of a script into words: quotes, variables, arithmetic and word splitting.

The grammar finds statements and nested expansions. Its leaves drop line breaks inside quotes and cut some words in
two, so the text between expansions is read here.
"""

import os.path
import re
from fnmatch import fnmatchcase

from tree_sitter import Node

from conformance.job.shell.arithmetic import calculate
from conformance.job.shell.syntax import Source
from conformance.job.shell.unresolved import is_resolved, is_unknown, marks, unknown, unset, without_unset
from conformance.job.shell.variables import Variables

_NAME = re.compile(rb"\$([A-Za-z_]\w*|[0-9@*#?$!-])")
_PLAIN = re.compile(rb"""[^\s"'\\$`]+|.""", re.DOTALL)
_COMMENT = re.compile(rb'(?<=\s)#[^\n"]*')
_LINES_OF_FLAGS = re.compile(rb"\n[ \t#]*--\w")
_PARAMETER = re.compile(
    rb"\$\{(?P<length>#(?=\w))?(?P<name>\w+|[@*#])(?:\[(?P<index>[^]]*)\])?(?P<sign>:?[-=+?]|##?|%%?|//?|,,|\^\^|)"
)


class _Words:
    """Words under construction. The last one is None until something, even an empty pair of quotes, starts it."""

    def __init__(self) -> None:
        self._words: list[str | None] = [None]

    def add(self, text: str) -> None:
        self._words[-1] = (self._words[-1] or "") + text

    def add_split(self, text: str) -> None:
        for piece in filter(None, re.split(r"(\s+)", text)):
            self.end() if piece.isspace() else self.add(piece)

    def end(self) -> None:
        self._words.append(None)

    @property
    def between(self) -> bool:
        return self._words[-1] is None

    def finished(self) -> list[str]:
        return [word for word in self._words if word is not None]


class Expander:
    def __init__(self, source: Source, variables: Variables) -> None:
        self._source, self._variables = source, variables

    def words(self, start: int, end: int, *, split_values: bool = True) -> list[str]:
        return self._scan(start, end, split_text=True, split_values=split_values)

    def string(self, start: int, end: int) -> str:
        return " ".join(self._scan(start, end, split_text=False, split_values=False))

    def here_document(self, statement: Node) -> str | None:
        """The text that `<<` gives a statement."""
        parts = {part.type: part for redirect in statement.children for part in redirect.children}
        if (body := parts.get("heredoc_body")) is None:
            return None
        if not self._source.text(parts["heredoc_start"]).isidentifier():
            return self._source.text(body).strip()
        return "".join(self._scan(*body.byte_range, split_text=False, split_values=False, document=True)).strip()

    def _scan(self, at: int, end: int, *, split_text: bool, split_values: bool, document: bool = False) -> list[str]:
        data, words, quoted = self._source.data, _Words(), document
        # Between quotes a shell has no comments, but among lines of flags people mean them.
        has_comments = _LINES_OF_FLAGS.search(data, at, end)
        while at < end:
            first = data[at : at + 1]
            if expansion := self._expansion_at(at):
                values, at = expansion
                for index, value in enumerate(values):
                    if index:
                        words.end()
                    words.add_split(value) if split_values and not quoted else words.add(value)
            elif quoted and has_comments and (comment := _COMMENT.match(data, at, end)):
                self._variables.commented.append(self._source.place_of_byte(at))
                at = comment.end()
            elif first == b'"' and not document:
                if quoted and not data.endswith((b"[@]}", b"$@"), 0, at):
                    words.add("")
                quoted, at = not quoted, at + 1
            elif not quoted and data.startswith((b"'", b"$'"), at):
                opening = data.index(b"'", at) + 1
                closing = end if (found := data.find(b"'", opening, end)) < 0 else found
                words.add(data[opening:closing].decode())
                at = closing + 1
            elif first == b"\\" and (escaped := data[at + 1 : at + 2]).isascii():
                if escaped != b"\n":
                    words.add(("\\" if quoted and escaped not in b'"\\$`' else "") + escaped.decode())
                at += 2
            elif split_text and not quoted and first.isspace():
                words.end()
                at += 1
            elif split_text and not quoted and first == b"#" and words.between:
                at = end if (found := data.find(b"\n", at, end)) < 0 else found
            else:
                plain = _PLAIN.match(data, at, end)
                assert plain is not None
                words.add(plain[0].decode())
                at = plain.end()
        return words.finished()

    def _expansion_at(self, at: int) -> tuple[list[str], int] | None:
        """The values of the expansion that starts here, and where it ends."""
        if node := self._source.expansions.get(at):
            # Inside quotes, the grammar counts the spaces before an expansion as part of it.
            text = self._source.text(node)
            indent = text[: len(text) - len(text.lstrip())]
            expanded = self._expand(node, at + len(indent))
            return [indent + "".join(expanded[:1]), *expanded[1:]] if indent else expanded, node.end_byte
        if match := _NAME.match(self._source.data, at):
            name = match[1].decode()
            values = self._variables.get(name) if name in "@*" else [self._variables.text(name)]
            return values or [], match.end()
        return None

    def _expand(self, node: Node, start: int) -> list[str]:
        data, end = self._source.data, node.end_byte
        if data.startswith((b"$((", b"$["), start):
            brackets = 1 if data.startswith(b"$[", start) else 2
            return [calculate(self.string(start + 1 + brackets, end - brackets), self._variables)]
        value = self._parameter(start, end) if node.type == "expansion" else self._substitute(node)
        return [unknown(data[start:end].decode())] if value is None else value

    def _parameter(self, start: int, end: int) -> list[str] | None:
        if not (match := _PARAMETER.match(self._source.data, start, end)):
            return None
        name, sign, index = match["name"].decode(), match["sign"].decode(), match["index"]
        values = self._variables.get(name)
        many = index in (b"@", b"*") or name in "@*"
        if not many:
            position = calculate(self.string(*match.span("index")), self._variables) if index else "0"
            if not position.isdecimal():
                return None
            values = (values or [])[int(position) :][:1] or [unset(name)]
        values, text = values or [], " ".join(values or [])
        if not sign and match.end() != end - 1:
            rest = self.string(match.end(), end - 1)
            return values[max(int(rest[1:]) - 1, 0) :] if name == "@" and re.fullmatch(r":\d+", rest) else None
        if match["length"]:
            return [str(len(values) if many else len(text))] if is_resolved(text) else None
        if not sign or sign[-1] == "?":
            return [text] if index == b"*" else values
        if is_unknown(text):
            return marks(text)[:1]
        if sign[-1] not in "-=+":
            edited = _edit(text, sign, self.string(match.end(), end - 1))
            return None if edited is None else [edited]
        missing = not without_unset(text) if sign[0] == ":" else not values or text == unset(name)
        if missing == (sign[-1] == "+"):
            return [""] if missing else values
        fallback = [self.string(match.end(), end - 1)]
        if sign[-1] == "=":
            self._variables.set(name, fallback)
        return fallback

    def _substitute(self, node: Node) -> list[str] | None:
        """The output of the few commands that scripts use as functions of their arguments."""
        if re.match(r"\$\(\s*cat\s*<<[^<|\n]*\n", self._source.text(node)):
            text = self.here_document(node.named_children[0])
            return None if text is None else [text]
        if [child.type for child in node.named_children] != ["command"]:
            return None
        command = node.named_children[0]
        name, *arguments = self.words(command.start_byte, command.end_byte) or [""]
        if name == "expr":
            return [calculate(" ".join(arguments), self._variables)]
        if name == "echo" and not (arguments and arguments[0] in ("-n", "-e")):
            return [" ".join(arguments)]
        if name == "dirname" and len(arguments) == 1 and is_resolved(arguments[0]):
            return [os.path.dirname(arguments[0]) or "."]
        return None


def _edit(text: str, sign: str, pattern: str) -> str | None:
    """`${name#pattern}` and its relatives."""
    if not is_resolved(text + pattern):
        return None
    if sign in (",,", "^^"):
        return text.lower() if sign == ",," else text.upper()
    if sign[0] == "/":
        old, _, new = pattern.partition("/")
        return None if re.search(r"^$|^[#%]|[*?[]", old) else text.replace(old, new, -1 if sign == "//" else 1)
    lengths = range(len(text) + 1)[:: -1 if len(sign) == 2 else 1]
    if sign[0] == "#":
        return next((text[length:] for length in lengths if fnmatchcase(text[:length], pattern)), text)
    cuts = (len(text) - length for length in lengths)
    return next((text[:cut] for cut in cuts if fnmatchcase(text[cut:], pattern)), text)
