"""Parses the subset of bash. Anything else is refused by line, because a parser that recovers would misread it."""

import re
from bisect import bisect
from typing import NamedTuple, NoReturn

from conformance.job.errors import JobError

DEEPEST = 40
NAME = r"[A-Za-z_][A-Za-z_0-9]*"
ASSIGNMENT = re.compile(rf"({NAME})(\[[^]]*\])?(\+?)=")
DECLARATIONS = ("export", "readonly", "local", "declare", "typeset")
_MOST_NODES = 50_000
_BLANKS = re.compile(r"(?:[ \t]|\\\n|\\\Z)*(?:#.*)?")
_WHOLE = r"(?=(?:\\\n)*(?:[ \t\n;&|()<>]|\Z))"
_END = rf"\Z|\)|;[;&]|(?:then|elif|else|fi|do|done|esac|\}}){_WHOLE}"
_WORD_END = r"[ \t\n;&|()<>]|\Z"
# Not the redirections in `sort <in 2>errors`.
_PLACEHOLDER = r"<(?=[^\s(])[^<>\n$;&|\"'`]*(?<!\s)>(?!(?<=\s[12]>) *[^\s\\#-])"
_ANSI = {"n": "\n", "t": "\t", "\\": "\\", "'": "'"}


class Node(NamedTuple):
    kind: str
    # What a literal or an operator stands for; otherwise the source.
    text: str
    parts: list["Node"]
    place: str


class Parser:
    def __init__(self, name: str, text: str, place: str | None = None, depth: int = 0) -> None:
        """`place` is that of code inside a string, which has no lines of its own."""
        self._name, self._text, self._place, self._depth = name, text, place, depth
        self._at = self._nodes = 0
        self._lines = [0, *(found.end() for found in re.finditer("\n", text))]
        self._documents: list[tuple[Node, str]] = []

    def script(self) -> Node:
        return self._block(r"\Z")

    def words(self, closing: str = r"\Z", end: str = _WORD_END, *, lines: bool = True) -> list[Node]:
        words = []
        while self._token(closing, lines=lines) is None:
            words.append(self._word(end))
        return words

    def _node(self, kind: str, start: int, parts: list[Node] | None = None, text: str | None = None) -> Node:
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            raise JobError(f"{self._where(start)}: more than {_MOST_NODES} words and parts of words")
        return Node(kind, self._text[start : self._at] if text is None else text, parts or [], self._where(start))

    def _where(self, at: int) -> str:
        return self._place or f"{self._name}, line {bisect(self._lines, at)}"

    def _refuse(self, at: int) -> NoReturn:
        found = self._text[at:].partition("\n")[0][:40] or "the end of the line"
        raise JobError(f"{self._where(at)}: cannot read the shell from {found!r} on; check the quotes and brackets")

    def _take(self, pattern: str | re.Pattern[str]) -> str | None:
        found = re.compile(pattern).match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else None

    def _token(self, pattern: str, *, lines: bool = False) -> str | None:
        self._take(_BLANKS)
        while lines and self._take("\n"):
            while self._documents:
                self._document(*self._documents.pop(0))
            self._take(_BLANKS)
        return self._take(pattern)

    def _expect(self, pattern: str, *, lines: bool = True) -> str:
        found = self._token(pattern, lines=lines)
        return self._refuse(self._at) if found is None else found

    def _deeper(self, step: int) -> None:
        self._depth += step
        if self._depth > DEEPEST:
            raise JobError(f"{self._where(self._at)}: nested more than {DEEPEST} deep")

    def _block(self, closing: str) -> Node:
        start, statements = self._at, []
        self._deeper(1)
        while self._token(f"(?={_END})", lines=True) is None:
            at, chain = self._at, [self._pipeline()]
            while sign := self._token(r"&&|\|\|"):
                chain.append(self._node(sign, at, [self._pipeline()], ""))
            statement = self._node("chain", at, chain) if chain[1:] else chain[0]
            background = self._expect(rf"&|;(?![;&])|(?=\n|{_END})", lines=False) == "&"
            statements.append(self._node("pipeline", at, [statement]) if background else statement)
        self._expect(closing)
        self._deeper(-1)
        return self._node("block", start, statements, "")

    def _pipeline(self) -> Node:
        negated, start = self._token(f"!{_WHOLE}", lines=True), self._at
        self._token(f"time{_WHOLE}")
        commands = [self._command()]
        while self._token(r"\|&|\|(?!\|)"):
            commands.append(self._command())
        node = self._node("pipeline", start, commands) if commands[1:] else commands[0]
        return self._node("!", start, [node]) if negated else node

    def _command(self) -> Node:
        keyword = self._token(rf"\(\(?|(?:\{{|if|while|until|for|case|\[\[){_WHOLE}", lines=True)
        start, words, redirections = self._at, [], []
        if not keyword and (head := self._take(r"function +[\w:.-]+(?: *\( *\))?|[\w:.-]+ *\( *\)")):
            if self._token(r"(?=[({])", lines=True) is None:
                self._refuse(start)
            return self._node("function", start, [self._command()], re.findall(r"[\w:.-]+", head)[-1])
        node = self._compound(keyword, start) if keyword else None
        while self._token(r"(?=[\n;|)]|&(?!>)|\Z)" + (f"|(?={_END})" if node else "")) is None:
            if sign := self._take(rf"(?!{_PLACEHOLDER}|[<>]\()(?:[0-9]*(?:<<[<-]?|<[&>]?|>[>&|]?)|&>>?)"):
                redirections.append(self._node("redirection", start, [self._word()], sign))
                if sign.lstrip("0123456789") in ("<<", "<<-"):
                    self._documents.append((redirections[-1], sign))
            else:
                words.append(self._refuse(self._at) if node else self._word())
        names = [word for word in words if not ASSIGNMENT.match(word.text)]
        has_array = any(word.parts[-1].kind == "array" for word in words)
        if not (node or words or redirections) or (has_array and names and names[0].text not in DECLARATIONS):
            self._refuse(start)
        node = node or self._node("command", start, words)
        return self._node("redirected", start, [node, *redirections]) if redirections else node

    def _compound(self, keyword: str, start: int) -> Node:
        parts = []
        if keyword in ("(", "{"):
            parts = [self._block(r"\)" if keyword == "(" else r"\}")]
        elif keyword == "((":
            parts = [self._arithmetic(r"\)\)")]
        elif keyword == "[[":
            while not self._token(rf"\]\]{_WHOLE}", lines=True):
                at = self._at
                parts.append(self._node("sign", at) if self._take(r"&&|\|\|?|[()<>]") else self._word())
        elif keyword == "if":
            following = "elif"
            while following == "elif":
                parts += [self._block("then"), self._block("")]
                following = self._expect("elif|else|fi")
            parts += [self._block("fi")] if following == "else" else []
        elif keyword == "case":
            parts = [self._word()]
            self._expect(f"in{_WHOLE}")
            while not self._token(f"esac{_WHOLE}", lines=True):
                self._take(r"\(")
                patterns = [self._word()]
                while self._expect(r"[|)]", lines=False) == "|":
                    patterns.append(self._word())
                parts += [self._node("patterns", start, patterns), self._block(";;(?!&)|(?=esac)")]
        elif keyword != "for":
            parts = [self._block("do"), self._block("done")]
        else:
            if self._token(r"\(\("):
                keyword = "for (("
                steps = [self._node("((", start, [self._arithmetic(end)]) for end in (";", ";", r"\)\)")]
                parts = [self._node("block", start, steps)]
            else:
                parts, listed = [self._word()], self._token(f"in{_WHOLE}", lines=True)
                arguments = Parser(self._name, '"$@"', self._where(start)).words()
                parts += self.words(r"(?=[;\n])", lines=False) if listed else arguments
            self._token(";")
            self._expect(f"do{_WHOLE}")
            parts.append(self._block("done"))
        return self._node(keyword, start, parts)

    def _document(self, redirection: Node, sign: str) -> None:
        delimiter, indent = redirection.parts[0].text, "\t*" if sign.endswith("-") else ""
        start, last = self._at, re.sub(r"""['"\\]""", "", delimiter)
        found = self._take(rf"(?:.*\n)*?{indent}{re.escape(last)}(?:\n|\Z)") or self._refuse(start)
        body = re.sub(f"(?m)^{indent}", "", found.removesuffix("\n")).removesuffix(last)
        inner = Parser(self._name, body, self._where(start), self._depth)
        parts = inner._parts(r"\Z", "$`\\") if last == delimiter else [self._node("quoted", start, text=body)]
        redirection.parts[0] = self._node("double", start, parts)

    def _arithmetic(self, closing: str) -> Node:
        start, parts, depth = self._at, [], 0
        while depth or not self._take(closing):
            at = self._at
            if sign := self._take(r"[()\];]"):
                depth += {"(": 1, ")": -1}.get(sign, 0)
                parts.append(self._node("quoted", at))
            else:
                quoted = self._quotation(at) if self._text.startswith('"', at) else None
                parts += [quoted] if quoted else self._parts(r'[()\];"]', '$`"\\') or self._refuse(start)
        return self._node("arithmetic", start, parts)

    def _word(self, end: str = _WORD_END) -> Node:
        self._take(_BLANKS)
        start, parts = self._at, self._parts(rf"(?!{_PLACEHOLDER}|[<>]\()(?:{end})")
        if ASSIGNMENT.fullmatch(self._text, start, self._at) and self._take(r"\("):
            self._deeper(1)
            parts.append(self._node("array", start, self.words(r"\)")))
            self._deeper(-1)
        return self._node("word", start, parts) if parts else self._refuse(start)

    def _parts(self, end: str, escapable: str | None = None) -> list[Node]:
        """The pieces of a word up to `end`. Between quotes, a backslash escapes only the `escapable`."""
        opening, parts = self._at, []
        self._deeper(1)
        while self._take(f"(?={end})") is None:
            start = self._at
            if found := self._take(r"(?s)\\.?"):
                literal = found if escapable and found[1:] not in escapable else found[1:]
                kind = "quoted" if self._take(r"(?<=[ \t])(?=[ \t]*\n)") is None else "stray"
                parts += [] if found == "\\\n" else [self._node(kind, start, text=literal)]
            elif node := self._expansion(start) or (None if escapable else self._quotation(start)):
                parts.append(node)
            elif self._take(r"[^\s\\$`'\"<>;&|()}\]]+|" + ("(?s:.)" if escapable else "[^']")):
                parts.append(self._node("quoted" if escapable else "plain", start))
            else:
                self._refuse(opening)
        self._deeper(-1)
        return parts

    def _quotation(self, start: int) -> Node | None:
        if found := self._take("'[^']*'"):
            return self._node("quoted", start, text=found[1:-1])
        if found := self._take(r"(?s)\$'(?:\\.|[^'\\])*'"):
            text = re.sub(r"(?s)\\(.)", lambda escape: _ANSI.get(escape[1], "\0"), found[2:-1])
            return self._node("unknown", start) if "\0" in text else self._node("quoted", start, text=text)
        if self._take(r'\$?"'):
            return self._node("double", start, self._parts('"', '$`"\\'), self._take('"'))
        if self._take(r"[<>]\("):
            return self._node("unknown", start, [self._block(r"\)")])
        return self._node("placeholder", start) if self._take(_PLACEHOLDER) else None

    def _expansion(self, start: int) -> Node | None:
        if opening := self._take(r"\$\(\(|\$\["):
            return self._node("arithmetic", start, self._arithmetic(r"\]" if opening == "$[" else r"\)\)").parts)
        if self._take(r"\$\("):
            return self._node("output", start, [self._block(r"\)")])
        if found := self._take(r"(?s)`(?:\\.|[^`\\])*`"):
            inner = Parser(self._name, re.sub(r"\\([$`\\])", r"\1", found[1:-1]), self._where(start), self._depth)
            return self._node("unknown" if '\\"' in found else "output", start, [inner.script()])
        if self._take(r"(?=\$\\\n|`)") is not None:
            self._refuse(start)
        if found := self._take(r"\$(?:[A-Za-z_](?:[A-Za-z_0-9]|\\\n)*|[0-9@*#?$!-])"):
            return self._node("parameter", start, [self._node("name", start, text=found[1:].replace("\\\n", ""))])
        if not self._take(r"\$\{"):
            return None
        name = self._take(rf"[#!]?(?:{NAME}|[0-9]+|[@*])|[#?$!-]") or self._refuse(start)
        parts = [self._node("name", start, text=name)]
        if self._take(r"\["):
            parts.append(self._arithmetic(r"\]"))
        if sign := self._take(r":?[-=+?]|##?|%%?|//?|,,?|\^\^?|[:@]"):
            parts.append(self._node("sign", start, self._parts(r"\}"), sign))
        return self._node("parameter", start, parts) if self._take(r"\}") else self._refuse(start)
