"""The package's statements, and probes that tell which of them ran.

A probe sets a byte of one shared file. That costs next to nothing, and it also works in ranks that are killed and in
autograd's threads, where a tracer loses lines.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_COMPILERS = re.compile(r"compiled|jit|intrinsic|overload|vectorize|register_model")
_COMPILER_IMPORTS = re.compile(r"^(from|import) (numba|llvmlite|[\w.]+\.(compiling|tracing|vectors))\b", re.MULTILINE)
_PRELUDE = """
with open({path!r}, "r+b") as __probes__:
    __reached__ = __import__("mmap").mmap(__probes__.fileno(), 0)
"""


@dataclass(frozen=True)
class Statement:
    file: str
    line: int
    # The enclosing classes and functions.
    scope: tuple[str, ...]
    # Without the blocks that it governs.
    text: str
    # The name by which other code gets at its effect.
    defines: str
    uses: frozenset[str]
    # It runs when a function is called, and not on import or in a compiler.
    is_probed: bool
    is_compiled: bool
    is_cached: bool

    @property
    def key(self) -> str:
        """Stays the same while other code moves."""
        return f"{self.file}:{'.'.join(self.scope)}:{self.text}"


def statements(package: Path) -> list[Statement]:
    return [
        statement
        for path in sorted(package.rglob("*.py"))
        for statement in _of_module(path.relative_to(package).as_posix(), ast.parse(path.read_text("utf-8")))
    ]


def compile_time(package: Path, everything: list[Statement]) -> set[Statement]:
    """The kernels, and what they call by name in modules that deal with a compiler: it runs as they are compiled."""
    files = {each.file for each in everything}
    files = {file for file in files if _COMPILER_IMPORTS.search((package / file).read_text("utf-8"))}
    rest = {each for each in everything if each.file in files and each.scope and not each.is_compiled}
    found = latest = {each for each in everything if each.is_compiled}
    while latest:
        # A function's signature belongs to the scope around it.
        scopes = {(each.file, each.scope[-1]) for each in latest}
        signatures = [each for each in everything if each.file in files and (each.file, each.defines) in scopes]
        names = {name for each in (*latest, *signatures) for name in each.uses}
        latest = {each for each in rest if each.scope[0] in names} - found
        found = found | latest
    return found


def probed(source: str, numbers: dict[int, int], probes: Path) -> ast.Module:
    """`numbers` has the byte of `probes` for each line that is to set one. No line moves."""
    module = ast.parse(source)
    for node in list(ast.walk(module)):
        for block in _blocks(node):
            block[:] = [each for statement in block for each in (*_probe(statement, numbers), statement)]
    # Nothing may precede the docstring and imports from __future__.
    first = sum(_is_docstring(node) or getattr(node, "module", None) == "__future__" for node in module.body)
    module.body[first:first] = ast.parse(_PRELUDE.format(path=str(probes))).body if numbers else []
    return module


def _probe(statement: ast.stmt, numbers: dict[int, int]) -> list[ast.stmt]:
    if statement.lineno not in numbers:
        return []
    return ast.increment_lineno(ast.parse(f"__reached__[{numbers[statement.lineno]}] = 1"), statement.lineno - 1).body


def _of_module(file: str, module: ast.Module) -> Iterator[Statement]:
    compiled = _compiled_functions(module)

    def walk(node: ast.AST, outer: tuple[ast.FunctionDef | ast.ClassDef, ...]) -> Iterator[Statement]:
        if isinstance(node, ast.stmt) and not _is_docstring(node):
            yield _describe(file, node, outer, compiled)
        inner = (*outer, node) if isinstance(node, ast.FunctionDef | ast.ClassDef) else outer
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from walk(child, inner)

    return walk(module, ())


def _describe(
    file: str, node: ast.stmt, outer: tuple[ast.FunctionDef | ast.ClassDef, ...], compiled: set[str]
) -> Statement:
    functions = [each for each in outer if isinstance(each, ast.FunctionDef)]
    scope = tuple(each.name for each in outer)
    parts = [
        child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.withitem | ast.arguments)
    ]
    targets = [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
    defines = functions[0].name if functions else getattr(node, "name", next(iter(targets), ""))
    is_compiled = not compiled.isdisjoint(scope)
    return Statement(
        file,
        node.lineno,
        scope,
        " ".join([type(node).__name__, *map(ast.unparse, parts)]),
        scope[0] if scope and defines.startswith("__") else defines,
        frozenset(name for part in parts for name in _names(part)),
        bool(functions) and not is_compiled,
        is_compiled,
        any("cache" in ast.unparse(mark) for function in functions for mark in function.decorator_list),
    )


def _compiled_functions(module: ast.Module) -> set[str]:
    """The kernels, and the functions of the same module that they call."""
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    outermost = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    pending = [each for each in functions if any(_COMPILERS.search(ast.unparse(mark)) for mark in each.decorator_list)]
    found: set[str] = set()
    while pending:
        function = pending.pop()
        found.add(function.name)
        pending += [outermost[name] for name in _names(function) & outermost.keys() - found]
    return found


def _names(node: ast.AST) -> set[str]:
    named = [each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute)]
    return {each.id if isinstance(each, ast.Name) else each.attr for each in named}


def _blocks(node: ast.AST) -> list[list[ast.stmt]]:
    blocks = [getattr(node, field, None) for field in ("body", "orelse", "finalbody")]
    return [block for block in blocks if isinstance(block, list)]


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
