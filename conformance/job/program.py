"""Finds the options that a training program gives to `enable()`, which its command line does not show."""

import ast
import shlex
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from mindspeed_npu.megatron.features import DEFAULTS, written

_MOST_BYTES = 2**20


def unchecked_options(program: str | None, folders: Sequence[Path], given: Container[str]) -> Iterator[str]:
    """A sentence for each call with options that are not among the `given` flags. The program is only parsed."""
    path = next((path for folder in folders if program and (path := folder / program).is_file()), None)
    try:
        tree = ast.parse(path.read_bytes()) if path and path.stat().st_size <= _MOST_BYTES else None
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    for call in _calls_of_enable(tree) if tree else ():
        missing = [
            _as_flag(keyword.arg, keyword.value)
            for keyword in call.keywords
            if keyword.arg in DEFAULTS and written(keyword.arg) not in given
        ]
        if flags := " ".join(filter(None, missing)):
            yield f"{path}, line {call.lineno}: the options of enable() are checked only if you add them: {flags}"


def _calls_of_enable(tree: ast.AST) -> Iterator[ast.Call]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "enable":
            yield node


def _as_flag(name: str, value: ast.expr) -> str:
    """Nothing for an option that stays off. One that is computed may be on."""
    if isinstance(value, ast.Constant) and value.value in (None, DEFAULTS[name]):
        return ""
    if isinstance(DEFAULTS[name], bool):
        return written(name)
    return f"{written(name)} {shlex.quote(str(value.value)) if isinstance(value, ast.Constant) else 'VALUE'}"
