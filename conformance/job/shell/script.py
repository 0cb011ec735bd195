"""Follows a script's statements, keeping its variables and listing its commands instead of running them.

A branch whose condition cannot be known is followed both ways, and what differs between them becomes unknown.
"""

import os.path
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tree_sitter import Node

from conformance.job.errors import JobError
from conformance.job.shell import conditions
from conformance.job.shell.arithmetic import calculate
from conformance.job.shell.syntax import Source, read_text
from conformance.job.shell.unresolved import is_resolved, shown, unknown, unset
from conformance.job.shell.variables import Variables
from conformance.job.shell.words import Expander

_MOST_STATEMENTS = 20_000
_SHELLS = ("bash", "sh", "zsh")
_PRINTERS = ("echo", "printf", "logger")

Outcome = bool | None


@dataclass(frozen=True)
class Command:
    words: list[str]
    place: str


class Script:
    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        self.variables = Variables(environment)
        self.variables.values.update({"0": [str(path)], "BASH_SOURCE": [str(path)]})
        self.commands: list[Command] = []
        # Files that the script sources, and that are not here.
        self.unread: list[str] = []
        self._folder = path.parent
        self._functions: dict[str, tuple[Source, Node]] = {}
        self._statements = 0

    def follow(self, source: Source) -> None:
        try:
            self._run(source, source.root)
        except RecursionError:
            raise JobError(f"{source.name} calls or sources itself without an end that can be worked out") from None

    def _run(self, source: Source, node: Node) -> Outcome:
        self._statements += 1
        if self._statements > _MOST_STATEMENTS:
            raise JobError(f"{source.place(node)}: gave up after {_MOST_STATEMENTS} statements")
        expand, parts = Expander(source, self.variables), node.children
        match node.type:
            case "variable_assignment" if not source.text(node).startswith("-"):
                self._assign(source, node)
                return True
            case "command" | "variable_assignment":
                start = (node.child_by_field_name("name") or node).start_byte
                return self._call(expand.words(start, node.end_byte), source.place(node))
            case "redirected_statement":
                return self._redirected(source, node)
            case "test_command":
                inner = parts[0].end_byte, parts[-1].start_byte
                return conditions.holds(expand.words(*inner, split_values=False), patterns=parts[0].type == "[[")
            case "compound_statement" if parts[0].type == "((":
                value = calculate(expand.string(parts[0].end_byte, parts[-1].start_byte), self.variables)
                return value != "0" if is_resolved(value) else None
            case "negated_command":
                return conditions.negation(self._run(source, parts[-1]))
            case "list":
                return self._and_or(source, node)
            case "if_statement":
                self._if(source, node, parts)
            case "case_statement":
                word = _field(node, "value")
                items = [part for part in parts if part.type == "case_item"]
                self._case(source, expand.string(word.start_byte, word.end_byte), items)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(source, node)
            case "function_definition":
                self._functions[source.text(_field(node, "name"))] = source, _field(node, "body")
            case "unset_command":
                for name in node.named_children:
                    self.variables.set(source.text(name), None)
            case "subshell" | "pipeline":
                outside = dict(self.variables.values)
                self._run_all(source, parts)
                self.variables.values = outside
            case _:
                return self._run_all(source, parts)
        return None

    def _run_all(self, source: Source, nodes: Sequence[Node]) -> Outcome:
        outcomes = [self._run(source, node) for node in nodes if node.is_named and node.type != "comment"]
        return outcomes[-1] if outcomes else None

    def _assign(self, source: Source, node: Node) -> None:
        expand, (target, sign, *value) = Expander(source, self.variables), node.children
        name = source.text(target).partition("[")[0]
        before = self.variables.get(name) or [] if sign.type == "+=" else []
        if target.type == "subscript":
            values = [*(self.variables.values.get(name) or []), unknown(source.text(target))]
        elif value and value[0].type == "array":
            values = [*before, *expand.words(value[0].start_byte + 1, value[0].end_byte - 1)]
        else:
            values = ["".join(before[:1]) + expand.string(sign.end_byte, node.end_byte), *before[1:]]
        # ARGS="$ARGS --more" is how a list of flags begins, too.
        self.variables.set(name, [text if text == unset(name) else text.replace(unset(name), "") for text in values])

    def _redirected(self, source: Source, node: Node) -> Outcome:
        """The grammar takes the arguments that follow a redirection for more of its targets."""
        first, *redirects = node.children
        later = [word for redirect in redirects for word in redirect.children_by_field_name("destination")[1:]]
        count, outcome = len(self.commands), self._run(source, first)
        if len(self.commands) > count:
            for word in later:
                self.commands[-1].words.extend(Expander(source, self.variables).words(word.start_byte, word.end_byte))
        return outcome

    def _call(self, words: list[str], place: str) -> Outcome:
        name, *arguments = words or [":"]
        if name in ("true", ":", "false"):
            return name != "false"
        if name == "test":
            return conditions.holds(arguments, patterns=False)
        if name == "let":
            for expression in arguments:
                calculate(expression, self.variables)
        elif name in ("read", "mapfile", "readarray"):
            for variable in filter(str.isidentifier, arguments):
                self.variables.set(variable, [unknown(f"${variable}, which is read at {place}")])
        elif name in ("source", ".") and arguments:
            self._include(arguments[0])
        elif name in self._functions:
            outside = self.variables.values.get("@")
            self.variables.set("@", arguments)
            self._run(*self._functions[name])
            self.variables.set("@", outside)
        elif (code := _code_in(words)) is not None:
            inner = Source.parse(f"the command at {place}", code)
            self._run(inner, inner.root)
        elif name not in _PRINTERS:
            self.commands.append(Command(words, place))
        return None

    def _include(self, name: str) -> None:
        paths = [Path(name), self._folder / name] if is_resolved(name) else []
        source = next(filter(None, map(_readable_source, paths)), None)
        if source:
            self._run(source, source.root)
        else:
            self.unread.append(shown(name))

    def _and_or(self, source: Source, node: Node) -> Outcome:
        left, sign, right = [part for part in node.children if part.type != "comment"]
        outcomes = [self._run(source, left)]
        goes_on = outcomes[0] if sign.type == "&&" else conditions.negation(outcomes[0])
        # In `cd here && torchrun ...`, the script is written for the case that the command succeeds.
        if goes_on is None and sign.type == "&&" and source.text(left).startswith(("cd ", "mkdir ", "source ")):
            goes_on = True
        self._branch(goes_on, source.place(node), lambda: outcomes.append(self._run(source, right)))
        return (conditions.all_of if sign.type == "&&" else conditions.any_of)(outcomes)

    def _if(self, source: Source, node: Node, parts: list[Node]) -> None:
        then = next(index for index, part in enumerate(parts) if part.type == "then")
        body = [part for part in parts[then:] if part.type not in ("elif_clause", "else_clause")]
        others = [part for part in parts[then:] if part not in body]

        def otherwise() -> None:
            if others and others[0].type == "elif_clause":
                self._if(source, others[0], [*others[0].children, *others[1:]])
            else:
                self._run_all(source, others)

        outcome = self._run_all(source, parts[:then])
        self._branch(outcome, source.place(node), partial(self._run_all, source, body), otherwise)

    def _case(self, source: Source, value: str, items: list[Node]) -> None:
        if items:
            expand, patterns = Expander(source, self.variables), items[0].children_by_field_name("value")
            texts = [expand.string(pattern.start_byte, pattern.end_byte) for pattern in patterns]
            outcome = "*" in texts or conditions.any_of(conditions.matches(value, text) for text in texts)
            body = partial(self._run_all, source, [part for part in items[0].children if part not in patterns])
            self._branch(outcome, source.place(items[0]), body, partial(self._case, source, value, items[1:]))

    def _loop(self, source: Source, node: Node) -> None:
        body = partial(self._run, source, _field(node, "body"))
        enters: Outcome = None
        if node.type == "for_statement":
            name, listed = source.text(_field(node, "variable")), node.children_by_field_name("value")
            expand = Expander(source, self.variables)
            values = expand.words(listed[0].start_byte, listed[-1].end_byte) if listed else []
            if all(is_resolved(value) and not re.search(r"[*{]", value) for value in values):
                for value in values:
                    self.variables.set(name, [value])
                    body()
                return
            self.variables.set(name, [unknown(f"${name} of the loop at {source.place(node)}")])
        elif node.children[0].type == "while":
            enters = False if self._run_all(source, node.children_by_field_name("condition")) is False else None
        self._branch(enters, source.place(node), body)

    def _branch(
        self, outcome: Outcome, place: str, then: Callable[[], object], otherwise: Callable[[], object] = lambda: None
    ) -> None:
        if outcome is not None:
            then() if outcome else otherwise()
            return
        before = dict(self.variables.values)
        then()
        after_then, self.variables.values = self.variables.values, before
        otherwise()
        self.variables.merge(after_then, f"the condition at {place}")


def _readable_source(path: Path) -> Source | None:
    try:
        source = Source.parse(str(path), read_text(path)) if os.path.isfile(path) else None
    except JobError:
        return None
    return None if source is None or source.first_error() else source


def _code_in(words: list[str]) -> str | None:
    """What `eval` or `bash -c`, perhaps behind srun or docker, would run."""
    if words[0] == "eval":
        return " ".join(words[1:])
    for shell, option, code in zip(words, words[1:], words[2:], strict=False):
        if shell.rpartition("/")[2] in _SHELLS and re.fullmatch(r"-[a-z]*c", option) and words[0] not in _PRINTERS:
            return code
    return None


def _field(node: Node, name: str) -> Node:
    child = node.child_by_field_name(name)
    if child is None:
        raise JobError(f"a {node.type.replace('_', ' ')} has no {name}")
    return child
