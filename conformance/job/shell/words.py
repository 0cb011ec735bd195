"""Expands words as bash does: variables, arithmetic and commands' output, then splitting and file names."""

import glob
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

from conformance.job.shell.arithmetic import calculate
from conformance.job.shell.state import FOLDER, Leaving, State, status
from conformance.job.shell.syntax import ASSIGNMENT, Node
from conformance.job.shell.unresolved import assumed, derived, doubted, is_only_marks, is_resolved, mark, place

# How a piece of a word takes part in splitting: not at all, as a pattern only, in full, or as a word's end.
_QUOTED, _PLAIN, _SPLIT, _END = range(4)
_Piece = tuple[str, int]
_BLANKS = " \t\n"
_ODD_TEXT = re.compile(r"\s#|\\\s|[^\0-\x7f]")
_PATTERN = re.compile(r"[*?]|\[[^][]*\]")
_ODD_PATTERN = re.compile(r"\\|\[\^|\[[:=.]|[?*+@!]\(")
_LONGEST_EDIT = 1000


class Expander:
    def __init__(self, state: State, output_of: Callable[[Node], str]) -> None:
        self._state, self._output_of = state, output_of
        # Where text was written that may be an accident of editing.
        self.oddities: dict[str, str] = {}

    def words(self, nodes: list[Node]) -> list[str]:
        words: list[list[_Piece]] = []
        for node in nodes:
            words.append([])
            plain = "".join(part.text if part.kind == "plain" else "_" for part in node.parts)
            if re.search(r",|\.\.", plain.partition("{")[2].rpartition("}")[0]):
                words[-1].append((mark(node.text, node.place), _QUOTED))
                continue
            for text, kind in self._word(node):
                separators = "".join(self._state.get("IFS") or _BLANKS)
                if kind == _SPLIT and separators != _BLANKS and {*text} & {*_BLANKS, *separators, "\0"}:
                    self._state.give_up("splitting by another IFS")
                for index, piece in enumerate(re.split("[ \t\n]+", text) if kind in (_SPLIT, _END) else [text]):
                    words += [[]] if index else []
                    words[-1] += [(piece, kind)] if piece or kind == _QUOTED else []
        self._state.spend(20 * len(words))
        return [self._file_name(pieces) for pieces in words if pieces]

    def string(self, node: Node) -> str:
        return _joined(self._word(node))

    def matches(self, value: str, pattern: Node) -> str:
        """The status of a comparison in `case` or `[[ ]]`."""
        return derived(pattern.text, pattern.place, _matches, value, _as_pattern(self._word(pattern)))

    def number(self, node: Node) -> str:
        return calculate(_joined(self._pieces(node.parts, _QUOTED)), self._state)

    def _file_name(self, pieces: list[_Piece]) -> str:
        """A pattern stays as it is if no file matches. Only for the working folder can that be told from here."""
        word = _joined(pieces)
        if not _PATTERN.search("".join("_" if kind == _QUOTED else text for text, kind in pieces)):
            return word
        pattern, folder = _as_pattern(pieces), assumed(self._state.text(FOLDER))
        self._state.spend(2000)
        if "/" in word or _ODD_PATTERN.search(pattern) or not folder or glob.glob(pattern, root_dir=folder):
            return doubted(word, word, self._state.place)
        return word

    def _word(self, node: Node) -> list[_Piece]:
        first, *rest = node.parts or [node._replace(text="")]
        text = first.text if first.kind == "plain" else ""
        if text.count("~") == 1 and (home := re.match(rf"({ASSIGNMENT.pattern})?~(?=/|\Z)", text)):
            folder = self._state.text("HOME") or mark("~", node.place)
            return [((home[1] or "") + folder, _QUOTED), (text[home.end() :], _PLAIN), *self._pieces(rest, _PLAIN)]
        if re.search("[=:]~" if ASSIGNMENT.match(text) else "^~", text):
            return [(mark("", node.place, ""), _QUOTED), *self._pieces(node.parts, _PLAIN)]
        return self._pieces(node.parts, _PLAIN)

    def _pieces(self, parts: list[Node], context: int) -> list[_Piece]:
        expanded, whole = _QUOTED if context == _QUOTED else _SPLIT, []
        for part in parts:
            match part.kind:
                case "plain" | "quoted" | "stray":
                    pieces = [(part.text, context if part.kind == "plain" else _QUOTED)]
                    if part.kind == "stray" or _ODD_TEXT.search(part.text if part is parts[0] else f" {part.text}"):
                        self.oddities[part.text] = part.place
                case "double" if any(re.match(r"\$(\{?@|\{!?\w+\[@\])", inner.text) for inner in part.parts):
                    # An empty list gives no word, even between quotes.
                    pieces = [piece for piece in self._pieces(part.parts, _QUOTED) if piece[0] or not part.parts[1:]]
                case "double":
                    pieces = [*self._pieces(part.parts, _QUOTED), ("", _QUOTED)]
                case "parameter":
                    pieces = self._parameter(part, expanded)
                case "arithmetic":
                    pieces = [(self.number(part), expanded)]
                case "output":
                    pieces = [(self._output_of(part), expanded)]
                case _:
                    pieces = [(mark(part.text, part.place), _QUOTED)]
            if part.kind == "placeholder":
                self._state.notes.append(f"{part.place}: {part.text} is a placeholder; fill it in before training")
            self._state.spend(sum(len(text) + 10 for text, _ in pieces))
            whole += pieces
        return whole

    def _parameter(self, node: Node, context: int) -> list[_Piece]:
        head, *rest = node.parts
        prefix, name = (head.text[0], head.text[1:]) if head.text[0] in "#!" and head.text[1:] else ("", head.text)
        index = rest.pop(0) if rest and rest[0].kind == "arithmetic" else None
        sign = rest[0].text if rest else ""
        every = name if name in "@*" else index.text[0] if index and index.text in ("@]", "*]") else ""
        values = self._values(node, prefix, name, index, every)
        is_default = sign.lstrip(":") in ("-", "=", "+", "?")
        # Between double quotes, bash has other rules for the quotes inside an expansion.
        if (prefix and sign) or re.search(r"[-=+]~" + (r"|\\[^\n]|'" if context == _QUOTED else ""), node.text):
            if "=" in node.text:
                self._state.give_up(node.text[:40])
            values = [mark(node.text, node.place)]
        elif is_default and (pieces := self._default(node, name, values, context)) is not None:
            return pieces
        elif not is_default:
            values = values or ([] if every else self._state.missing(name))
            values = self._edit(node, values, every) if sign else values
        if every == "*" and self._state.text("IFS")[:1] != " ":
            self._state.give_up("joining by another IFS")
        values = [" ".join(values)] if every == "*" else values
        return [piece for value in values for piece in ((" ", _END), (value, context))][1:]

    def _values(self, node: Node, prefix: str, name: str, index: Node | None, every: str) -> list[str]:
        state, derive = self._state, partial(derived, node.text, node.place)
        is_argument = name.isdigit() and name != "0"
        values = state.get("@" if is_argument or name in "@*#" else name) or []
        doubts = "".join(filter(is_only_marks, values))
        if name == "#" or (every and prefix == "#"):
            return [derive(lambda _: str(sum(is_resolved(value) or assumed(value) != "" for value in values)), doubts)]
        if prefix == "!":
            return list(map(str, range(len(values)))) if every and not doubts else [mark(node.text, node.place)]
        if every:
            return values
        at = str(int(name[:9]) - 1) if is_argument else "0"
        if index:
            at = "-1" if "A" in state.attributes.get(name, "") else self.number(index)
        if (position := int(assumed(at) or -1)) < 0:
            return [mark(node.text, node.place)]
        found = values[position : position + 1]
        if not is_resolved(doubts := "".join(filter(is_only_marks, values[:position])) + at):
            found = [doubted("".join(found), node.text, place(doubts))]
        if prefix:
            return [
                derive(lambda text: str(len(text)) if text.isascii() else None, "".join(found or state.missing(name)))
            ]
        return found

    def _default(self, node: Node, name: str, values: list[str], context: int) -> list[_Piece] | None:
        """`${name:-word}` and its relatives. None if the variable's own value stands."""
        state, value, (_, sign, operand, _) = self._state, " ".join(values), node.parts[-1]
        is_open = is_only_marks("".join(value.split()))
        is_set = assumed(value) != "" if sign[0] == ":" or is_open else bool(values)
        if (is_open and re.search(r".\$[{(\[].*(=|\+\+|--)", node.text)) or (sign[-1] == "=" and node.parts[2:]):
            state.give_up(node.text[:40])
        if sign[-1] == "?" and not (is_set or is_open):
            raise Leaving("exit", f"{node.place}: ${name} is not set, so {node.text[:80]} ends the script")
        if sign[-1] == "?" or is_set != (sign[-1] == "+"):
            return None
        pieces = self._pieces(operand, context)
        if is_open:
            pieces = [(doubted(text, node.text, place(value)), kind) for text, kind in pieces or [("", context)]]
        if sign[-1] == "=":
            state.set(name, [_joined(pieces), *(state.get(name) or [])[1:]])
            return [(_joined(pieces), context)]
        return pieces

    def _edit(self, node: Node, values: list[str], every: str) -> list[str]:
        _, sign, operand, _ = node.parts[-1]
        if every:
            start = re.fullmatch(r"\$\{@:([1-9][0-9]?)\}", node.text) if not any(map(is_only_marks, values)) else None
            return values[int(start[1]) - 1 :] if start else [mark(node.text, node.place)]
        if sign == ":":
            bounds = [calculate(bound, self._state) for bound in _joined(self._pieces(operand, _QUOTED)).split(":")]
            return [derived(node.text, node.place, _substring, "".join(values), *bounds)]
        self._state.spend(100 * min(len("".join(values)), _LONGEST_EDIT))
        pattern = _as_pattern(self._pieces(operand, _SPLIT))
        return [derived(node.text, node.place, _edited, "".join(values), sign, pattern)]


def _joined(pieces: list[_Piece]) -> str:
    return "".join(text for text, _ in pieces)


def _as_pattern(pieces: list[_Piece]) -> str:
    return "".join(glob.escape(text) if kind == _QUOTED else text for text, kind in pieces)


def _matches(value: str, pattern: str) -> str | None:
    return None if _ODD_PATTERN.search(pattern) or len(pattern) > _LONGEST_EDIT else status(fnmatchcase(value, pattern))


def _substring(text: str, start: str, length: str | None = None, *others: str) -> str | None:
    if others or "-" in f"{start}{length}" or not text.isascii():
        return None
    return text[int(start) :][: int(length) if length else None]


def _edited(text: str, sign: str, pattern: str) -> str | None:
    """`${name#pattern}` and its relatives."""
    if sign in (",,", "^^") and text.isascii() and not pattern:
        return text.lower() if sign == ",," else text.upper()
    if sign[0] not in "#%" or len(text) > _LONGEST_EDIT or not _matches("", pattern):
        return None
    cuts = range(len(text) + 1)[:: 1 if sign in ("#", "%%") else -1]
    if sign[0] == "#":
        return next((text[cut:] for cut in cuts if fnmatchcase(text[:cut], pattern)), text)
    return next((text[:cut] for cut in cuts if fnmatchcase(text[cut:], pattern)), text)
