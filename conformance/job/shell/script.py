"""Follows a script's statements, keeping its variables and listing its commands instead of running them."""

import os.path
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from conformance.job.errors import JobError
from conformance.job.shell import builtins
from conformance.job.shell.assignments import assign, declare
from conformance.job.shell.conditions import double_brackets, negated
from conformance.job.shell.files import read_text
from conformance.job.shell.state import FALSE, FOLDER, OUTPUT, STATUS, TRUE, UNREAD, Leaving, State, status
from conformance.job.shell.syntax import ASSIGNMENT, DECLARATIONS, DEEPEST, Node, Parser
from conformance.job.shell.unresolved import assumed, derived, doubted, is_only_marks, is_resolved, mark, shown
from conformance.job.shell.words import Expander

_CANN = re.compile(r"(?i)/(ascend(-toolkit)?|cann(-[^/]*)?|nnae|nnal|atb|asdsip)(/latest|/[0-9][^/]*)?/set_env\.sh$")
# Of a file that is not here. The first is `$ASCEND_HOME/set_env.sh`, with the variable unset.
_LIKELY_CANN = re.compile(r"(^|/toolkit)/set_env\.sh$")
_SET_BY_CANN = ("LD_LIBRARY_PATH", "PYTHONPATH", "ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ATB_HOME_PATH")
# Any other name may be that of a function in an unread file.
_PROGRAMS = re.compile(
    r".*/.*|python[\d.]*|pip3?|torchrun|msrun|mpirun|srun|deepspeed|nohup|env|bash|conda|npu-smi|nvidia-smi|ulimit"
    r"|mkdir|rm|cp|mv|ln|ls|cat|tee|touch|chmod|date|sleep|hostname|which|grep|sed|awk|pkill|git"
)


class Command(NamedTuple):
    words: list[str]
    place: str
    # What was not followed before it.
    unresolved: list[str]


class Script:
    def __init__(self, path: str, environment: Mapping[str, str]) -> None:
        self.state = State(path, environment)
        self.expand = Expander(self.state, self._output_of)
        self.commands: list[Command] = []
        self._functions: list[Node] = []
        # Names of files that the script may have written by now.
        self._touched: set[str] = set()
        self._depth = self._testing = 0

    def follow(self, name: str, text: str) -> None:
        """Raises Leaving if the script ends before its last line."""
        statements = Parser(name, text).script().parts
        for statement, following in zip(statements, [*statements[1:], None], strict=False):
            try:
                self._run(statement)
            except ArithmeticError:
                # Bash drops the rest of the line or block. A WORLD_SIZE made of a mistyped name harms nothing else.
                lone = ASSIGNMENT.match(statement.text) if len(statement.parts) == 1 else None
                if not lone or (following and following.place == statement.place) or statement.kind != "command":
                    raise JobError(f"{self.state.place}: this arithmetic is wrong, or outside the subset") from None
                self.state.set(lone[1], [mark(statement.text, statement.place)])

    def _run(self, node: Node, *, testing: bool = False) -> None:
        """`testing`: its status is asked for, so `set -e` does not apply."""
        state = self.state
        state.place = node.place
        state.spend()
        if self._depth > 3 * DEEPEST:
            raise JobError(f"{node.place}: functions, blocks and files are nested more than {3 * DEEPEST} deep")
        self._depth, self._testing = self._depth + 1, self._testing + testing
        try:
            if outcome := self._statement(node):
                state.set(STATUS, [outcome])
                may_end = node.kind in ("command", "(", "((", "[[") and state.text("-e") == TRUE and not self._testing
                if may_end and is_resolved(outcome) and outcome != TRUE:
                    raise Leaving("exit", f"{node.place}: this command fails, so `set -e` ends the script")
        finally:
            self._depth, self._testing = self._depth - 1, self._testing - testing

    def _statement(self, node: Node) -> str | None:
        """Its status, unless that is the last inner statement's."""
        state, parts = self.state, node.parts
        match node.kind:
            case "command":
                return self._command(parts)
            case "redirected":
                self._redirected(parts[0], parts[1:])
            case "((":
                return derived(node.text, "", lambda value: status(value != "0"), self.expand.number(parts[0]))
            case "[[":
                return double_brackets(parts, self.expand, state)
            case "!":
                self._run(parts[0], testing=True)
                return negated(state.text(STATUS))
            case "chain":
                self._run(parts[0], testing=True)
                for link in parts[1:]:
                    state.place, going_on = node.place, partial(self._run, link.parts[0], testing=link is not parts[-1])
                    state.branch(going_on) if link.kind == "&&" else state.branch(lambda: None, going_on)
            case "if":
                self._choose(parts, partial(self._run, testing=True))
            case "case":
                self._choose(parts[1:], partial(self._match, self.expand.string(parts[0])))
            case "for" | "for ((" | "while" | "until":
                with state.left_by("break"):
                    self._loop(node)
                return mark(node.kind, node.place)
            case "function":
                self._functions.append(parts[0])
                state.set(f"{node.text}()", [str(len(self._functions) - 1)])
                return TRUE
            case "(":
                return self._apart(parts[0])[0]
            case "pipeline":
                before = state.get(OUTPUT)
                for part in parts:
                    self._apart(part)
                state.set(OUTPUT, before)
                builtins.write(mark(node.text, node.place), state)
                return mark(node.text, node.place)
            case _:
                for part in parts:
                    self._run(part)
        return None

    def _apart(self, node: Node, *, captured: bool = False) -> tuple[str, str]:
        """The status and the output of a subshell."""
        state, outside, where = self.state, self.state.copy(), self.state.place
        if captured:
            state.scopes[0].update({OUTPUT: [""], "-e": None})
        try:
            with state.left_by("exit"):
                self._run(node)
            outcome, output = state.text(STATUS), state.get(OUTPUT)
            # Any command that fails unforeseen ends it early.
            outcome = outcome if state.get("-e") is None else doubted(outcome, "( )", where)
        finally:
            state.scopes, state.place = outside, where
        state.set(STATUS if captured else OUTPUT, [outcome] if captured else output)
        return outcome, "".join(output or ())

    def _output_of(self, node: Node) -> str:
        output = self._apart(node.parts[0], captured=True)[1].rstrip("\n")
        return mark(node.text, node.place) if assumed(output) is None and is_only_marks(output) else output

    def _redirected(self, node: Node, redirections: list[Node]) -> None:
        state, targets = self.state, [self.expand.string(redirection.parts[0]) for redirection in redirections]
        signs, before = [redirection.text for redirection in redirections], state.get(OUTPUT)
        if [part.text for part in node.parts] == ["cat"] and signs in (["<<"], ["<<-"]):
            builtins.write(targets[0], state)
            state.set(STATUS, [TRUE])
            return
        self._run(node)
        if before and any(re.fullmatch("[1&]?>.?", sign) for sign in signs) and "/dev/stdout" not in targets:
            state.set(OUTPUT, before)
        elif not node.parts or {"1", "/dev/stdout"} & {*targets}:
            builtins.write(mark(node.text, node.place), state)
        if files := {*targets} - {"/dev/null", "1", "2"}:
            self._touched.update(map(os.path.basename, files))
            state.set(STATUS, [mark("$?", node.place)])

    def _choose(self, parts: list[Node], test: Callable[[Node], None]) -> None:
        """`parts` are conditions and their blocks in turn, and perhaps a last block."""
        if len(parts) > 1:
            test(parts[0])
            self.state.place = parts[0].place
            self.state.branch(partial(self._run, parts[1]), partial(self._choose, parts[2:], test))
        else:
            self._run(parts[0]) if parts else self.state.set(STATUS, [TRUE])

    def _match(self, value: str, patterns: Node) -> None:
        outcomes = [TRUE if node.text == "*" else self.expand.matches(value, node) for node in patterns.parts]
        outcome = TRUE if TRUE in outcomes else derived("case", "", lambda *each: status(TRUE in each), *outcomes)
        self.state.set(STATUS, [outcome])

    def _loop(self, node: Node) -> None:
        state, (head, *listed, body) = self.state, node.parts
        values, before = self.expand.words(listed), state.copy()

        def one_pass(value: str) -> None:
            if node.kind == "for":
                state.set(head.text, [value])
            with state.left_by("continue"):
                self._run(body)

        if node.kind == "for" and not any(map(is_only_marks, values)):
            for value in values:
                one_pass(value)
            return
        # The passes are not counted. Whatever one changes is put in doubt, until a pass changes nothing further.
        changing, count = set[tuple[int, str]](), -1
        while count < (count := len(changing)):
            if node.kind != "for":
                self._run(head, testing=True)
            if node.kind == "while" and state.text(STATUS) == FALSE and not count:
                return
            state.place = node.place
            state.set(STATUS, [mark(node.kind, node.place, FALSE)])
            state.branch(partial(one_pass, mark(f"${head.text}", node.place)))
            for depth, (old, new) in enumerate(zip(before, state.scopes, strict=True)):
                for name in [name for name in new if new[name] != old.get(name)]:
                    changing.add((depth, name))
                    new[name] = [doubted(value, f"${name}", node.place) for value in new[name] or [""]]

    def _command(self, nodes: list[Node]) -> str:
        state, count = self.state, next((i for i, node in enumerate(nodes) if not ASSIGNMENT.match(node.text)), None)
        prefixes, nodes = nodes[:count], nodes[count:] if count is not None else []
        if nodes and nodes[0].text in DECLARATIONS and not prefixes:
            return declare(nodes, self.expand, state)
        if not (words := self.expand.words(nodes)):
            state.set(STATUS, [mark("$?", state.place) if nodes else TRUE])
            for prefix in prefixes:
                assign(prefix, self.expand, state)
            return state.text(STATUS)
        names = [re.split(r"[=+[]", prefix.text)[0] for prefix in prefixes]
        if any(
            re.search(rf"\{{{name}:?=|{name}(\+\+|--)", node.text) for name, node in zip(names, prefixes, strict=True)
        ):
            state.give_up("an assignment inside a temporary one")
        with state.scope({name: state.get(name) for name in names}):
            for prefix in prefixes:
                assign(prefix, self.expand, state)
            return self._call(words)

    def _call(self, words: list[str]) -> str:
        state, (name, *arguments), where = self.state, words, self.state.place
        if function := state.text(f"{name}()"):
            if not is_resolved(function):
                state.give_up(f"{name}, which is defined in an open branch,")
                return function
            with state.scope({"@": arguments, "(function)": None}), state.left_by("return"):
                self._run(self._functions[int(function)])
        elif name in ("exit", "return", "break", "continue"):
            if not state.can_leave(name) or (name in ("break", "continue") and arguments not in ([], ["1"])):
                state.give_up(f"this `{name}`")
                return FALSE
            if arguments:
                state.set(STATUS, [arguments[0] if re.fullmatch("0|[1-9][0-9]?", arguments[0]) else mark(name, where)])
            raise Leaving(name, f"{where}: the script exits here")
        elif name == "exec" and arguments:
            self._program(arguments)
            raise Leaving("exit", f"{where}: `exec` ends the script")
        elif name in ("source", ".") and arguments:
            self._source(*arguments)
        elif name == "eval":
            self._code(" ".join(arguments))
        elif name in DECLARATIONS:
            state.give_up(f"this `{name}`")
        elif (outcome := builtins.follow(words, state)) is not None:
            return outcome
        else:
            self._program(words)
        return state.text(STATUS)

    def _program(self, words: list[str]) -> None:
        state, name, where = self.state, words[0], self.state.place
        self._touched.update(map(os.path.basename, words) if name not in ("cat", "ls", "dirname", "grep") else ())
        shells = [i for i, word in enumerate(words[:-2]) if re.fullmatch("(.*/)?(ba)?sh", word)]
        if at := next((i + 2 for i in shells if re.fullmatch("-[lx]*c", words[i + 1])), 0):
            # The new shell has only the variables that were exported, which is not followed.
            outside, first = state.copy(), len(self.commands)
            state.doubt_all()
            visible = {key: value for scope in state.scopes for key, value in scope.items()}
            state.scopes = [{key: value for key, value in visible.items() if not key.endswith(("()", "-e", "-u"))}]
            with state.left_by("exit"):
                self._code(words[at])
            for command in self.commands[first:]:
                command.words[:0] = words[: at - 2]
            state.scopes, state.place = outside, where
        else:
            self.commands.append(Command(words, where, list(dict.fromkeys(state.unresolved))))
        builtins.write(derived(name, where, builtins.output, state.text(FOLDER), *words), state)
        may_be_function = state.get(UNREAD) or f"BASH_FUNC_{name}%%" in state.scopes[0] or not is_resolved(name)
        if (may_be_function and not _PROGRAMS.fullmatch(name)) or name == "module":
            state.doubt_all()
        state.set(STATUS, [mark(name, where)])

    def _code(self, code: str) -> None:
        where = self.state.place
        self.state.spend(len(code) * 10)
        self.state.set(STATUS, [TRUE])
        self._run(Parser("", code, where).script())
        if not is_resolved(code):
            self.state.place = where
            self.state.doubt_all()

    def _source(self, name: str, *arguments: str) -> None:
        state, where, guess = self.state, self.state.place, assumed(name) or ""
        folders = [] if "/" in guess else (assumed(state.text("PATH")) or "").split(":")
        found = [folder for folder in folders if folder and os.path.isfile(os.path.join(folder, guess))]
        path = derived(name, where, os.path.join, *(found[:1] or [state.text(FOLDER)] * (guess[:1] != "/")), name)
        file = assumed(path) or ""
        state.set(STATUS, [TRUE])
        if _CANN.search(guess or shown(name)) or (_LIKELY_CANN.search(guess) and not os.path.isfile(file)):
            for variable in _SET_BY_CANN:
                state.set(variable, [mark(f"${variable}", where)])
            return
        if is_read := os.path.isfile(file) and os.access(file, os.R_OK):
            text, outer = read_text(Path(file)), state.get("BASH_SOURCE")
            state.spend(len(text) * 10)
            state.set("BASH_SOURCE", [name])
            if arguments:
                state.give_up("`source` with arguments")
            with state.left_by("return"):
                self.follow(os.path.normpath(file), text)
            state.set("BASH_SOURCE", outer)
        else:
            state.notes.append(f"{where}: {shown(name)} is sourced, but could not be read")
        if not (is_read and is_resolved(path)) or os.path.basename(file) in self._touched:
            state.place = where
            state.doubt_all()
