"""The population: what mutmut's operators make of the package's logic.

mutmut's own walk passes over decorated functions and module level, where the kernels and their constants are. This one
passes over only what `_is_logic` names.
"""

import difflib
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

# mutmut leaves the first two alone as well.
_OPAQUE_CALLS = re.compile(r"len|isinstance|TypeVar|ParamSpec|.*\.getLogger|warnings\.warn|print|_?logger\.\w+")
_WORDING_KEYWORDS = ("help", "metavar", "title", "description")
_PROSE = re.compile(r"\w\W* \W*\w+\W* \W*\w")


@dataclass(frozen=True)
class Mutant:
    """The `number`th change to `file`, in the statement that starts at `line`."""

    file: str
    number: int
    line: int
    operator: str

    @property
    def name(self) -> str:
        return f"{self.file}#{self.number}"


@dataclass(frozen=True)
class _Change:
    line: int
    operator: str
    before: cst.CSTNode
    after: cst.CSTNode


def population(package: Path) -> list[Mutant]:
    return [
        Mutant(path.relative_to(package).as_posix(), number, change.line, change.operator)
        for path in sorted(package.rglob("*.py"))
        for number, change in enumerate(_changes(path.read_text("utf-8"))[1])
    ]


def shuffled(mutants: list[Mutant], seed: int) -> list[Mutant]:
    """Any first part of this is a uniform sample, so a run can stop and go on at any point."""
    return random.Random(seed).sample(mutants, len(mutants))


def mutated(source: str, number: int) -> str:
    module, changes = _changes(source)
    result = module.deep_replace(changes[number].before, changes[number].after)
    code: str = cst.ensure_type(result, cst.Module).code
    return code


def difference(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), n=0, lineterm="")
    return "\n".join(f"{line[0]} {line[1:].strip()}" for line in list(lines)[2:] if line[0] in "+-")


@cache
def _changes(source: str) -> tuple[cst.Module, list[_Change]]:
    wrapper = MetadataWrapper(cst.parse_module(source))
    positions = wrapper.resolve(PositionProvider)

    def walk(node: cst.CSTNode, line: int) -> Iterator[_Change]:
        if isinstance(node, cst.BaseStatement):
            line = positions[node].start.line
        for kind, operator in mutation_operators:
            for after in operator(node) if isinstance(node, kind) else ():
                if not _changes_only_words(node, after):
                    yield _Change(line, operator.__name__.removeprefix("operator_"), node, after)
        for child in node.children:
            if _is_logic(child, node):
                yield from walk(child, line)

    return wrapper.module, list(walk(wrapper.module, 0))


def _is_logic(node: cst.CSTNode, parent: cst.CSTNode) -> bool:
    """Types, decorators and the wording of messages are not."""
    match node:
        case cst.Annotation() | cst.Decorator() | cst.Raise() | cst.If(test=cst.Name("TYPE_CHECKING")):
            return False
        case cst.Assign(targets=[cst.AssignTarget(cst.Name(name))], value=value):
            is_alias = re.fullmatch(r"_?[A-Z]\w*[a-z]\w*", name) and not isinstance(value, cst.Call)
            return not (is_alias or name == "__all__" or (isinstance(value, cst.Call) and _is_type_variable(value)))
        case cst.Call():
            return not _OPAQUE_CALLS.fullmatch(_callee(node))
        case cst.Arg():
            is_type = isinstance(parent, cst.Call) and _callee(parent) == "cast" and node is parent.args[0]
            return not (is_type or (node.keyword and node.keyword.value in _WORDING_KEYWORDS))
    return not _is_prose(node) and not (isinstance(parent, cst.Assert) and node is parent.msg)


def _changes_only_words(before: cst.CSTNode, after: cst.CSTNode) -> bool:
    """A call's argument that is no logic was blanked or dropped."""
    if not (isinstance(before, cst.Call) and isinstance(after, cst.Call)):
        return False
    lost = [argument for argument in before.args if argument not in after.args]
    return any(not _is_logic(argument, before) or _is_prose(argument.value) for argument in lost)


def _is_prose(node: cst.CSTNode) -> bool:
    """A string with three words in a row."""
    match node:
        case cst.SimpleString():
            return bool(_PROSE.search(node.raw_value))
        case cst.FormattedString():
            words = [part.value if isinstance(part, cst.FormattedStringText) else "value" for part in node.parts]
            return bool(_PROSE.search("".join(words)))
        case cst.ConcatenatedString():
            return _is_prose(node.left) or _is_prose(node.right)
    return False


def _is_type_variable(call: cst.Call) -> bool:
    return _callee(call) in ("TypeVar", "ParamSpec")


def _callee(call: cst.Call) -> str:
    return get_full_name_for_node(call.func) or ""
