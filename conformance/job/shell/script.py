"""Follows a script's statements, keeping its variables and listing its commands instead of running them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tree_sitter import Node

from conformance.job.errors import JobError
from conformance.job.shell import builtins, conditions
from conformance.job.shell.arithmetic import calculate
from conformance.job.shell.flow import Flow, Outcome
from conformance.job.shell.syntax import Source, field, readable_source
from conformance.job.shell.unresolved import is_resolved, shown, unknown, unset
from conformance.job.shell.variables import Variables
from conformance.job.shell.words import Expander

_MOST_STATEMENTS = 20_000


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
        self._flow = Flow(self.variables)

    def follow(self, source: Source) -> None:
        try:
            with self._flow.left_by("exit"):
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
                word = field(node, "value")
                items = [part for part in parts if part.type == "case_item"]
                self._case(source, expand.string(word.start_byte, word.end_byte), items)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(source, node)
            case "function_definition":
                self._functions[source.text(field(node, "name"))] = source, field(node, "body")
            case "declaration_command":
                self._declare(source, node)
            case "unset_command":
                for name in node.named_children:
                    self.variables.set(source.text(name), None)
            case "subshell" | "pipeline":
                outside = dict(self.variables.values)
                with self._flow.left_by("exit"):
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

    def _declare(self, source: Source, node: Node) -> None:
        options = "".join(text for part in node.named_children if (text := source.text(part)).startswith("-"))
        is_local = node.children[0].type in ("local", "declare", "typeset") and "g" not in options
        for part in node.named_children:
            name = re.split(r"[=+[]", source.text(part))[0]
            if is_local and name.isidentifier():
                self.variables.make_local(name)
            self._run(source, part)
            if "i" in options and part.type == "variable_assignment":
                self.variables.set(name, [calculate(self.variables.text(name), self.variables)])

    def _redirected(self, source: Source, node: Node) -> Outcome:
        """The grammar takes the arguments that follow a redirection for more of its targets."""
        first, *redirects = node.children
        later = [word for redirect in redirects for word in redirect.children_by_field_name("destination")[1:]]
        count, outcome = len(self.commands), self._run(source, first)
        if re.match(r"(IFS=\S* )?read .*-r?d", source.text(first)):
            name, text = source.text(first).split()[-1], Expander(source, self.variables).here_document(node)
            if text is not None:
                self.variables.set(name, [text])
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
        if name in ("return", "break", "continue") or (name == "exit" and self._really_exits(arguments)):
            self._flow.leave(name)
        elif builtins.follow(name, arguments, self.variables, place):
            pass
        elif name in ("source", ".") and arguments:
            self._include(arguments[0])
        elif name in self._functions:
            with self.variables.inside_function(arguments), self._flow.left_by("return"):
                self._run(*self._functions[name])
        elif (code := builtins.code_in(words)) is not None:
            inner = Source.parse(f"the command at {place}", code)
            self._run(inner, inner.root)
        elif name not in builtins.PRINTERS:
            self.commands.append(Command(words, place))
        return None

    def _really_exits(self, arguments: list[str]) -> bool:
        """An exit before the launch guards against missing arguments or variables, which the real run has."""
        launched = any(word.endswith(".py") for command in self.commands for word in command.words)
        return self._flow.in_doubt or (launched and arguments in ([], ["0"], [unknown("$?")]))

    def _include(self, name: str) -> None:
        paths = [Path(name), self._folder / name] if is_resolved(name) else []
        source = next(filter(None, map(readable_source, paths)), None)
        if source:
            with self._flow.left_by("return"):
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
        self._flow.branch(goes_on, source.place(node), lambda: outcomes.append(self._run(source, right)))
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
        self._flow.branch(outcome, source.place(node), partial(self._run_all, source, body), otherwise)

    def _case(self, source: Source, value: str, items: list[Node]) -> None:
        if items:
            expand, patterns = Expander(source, self.variables), items[0].children_by_field_name("value")
            texts = [expand.string(pattern.start_byte, pattern.end_byte) for pattern in patterns]
            outcome = "*" in texts or conditions.any_of(conditions.matches(value, text) for text in texts)
            body = partial(self._run_all, source, [part for part in items[0].children if part not in patterns])
            self._flow.branch(outcome, source.place(items[0]), body, partial(self._case, source, value, items[1:]))

    def _loop(self, source: Source, node: Node) -> None:
        with self._flow.left_by("break"):
            self._passes(source, node)

    def _passes(self, source: Source, node: Node) -> None:
        def body() -> None:
            with self._flow.left_by("continue"):
                self._run(source, field(node, "body"))

        enters: Outcome = None
        if node.type == "for_statement":
            name, listed = source.text(field(node, "variable")), node.children_by_field_name("value")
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
        self._flow.branch(enters, source.place(node), body)
