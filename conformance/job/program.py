"""What a training program's command line does not show: its kind of model, and the options it gives to `enable()`."""

import ast
import os.path
import re
import shlex
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from mindspeed_npu.megatron.features import DEFAULTS, written

_MOST_BYTES = 2**20
# As words of a program's name: other architectures, other losses, and no training.
_OTHER_WORK = re.compile(
    r"(?<![a-z])(bert|t5|mamba|hybrid|retro|ict|vision|vlm|llava|mimo|deepseek4|rl|rlhf|dpo|ppo|grpo"
    r"|convert|preprocess|inference|evaluat[a-z]+|generat[a-z]+)(?![a-z])"
)


def is_other_work(program: str) -> bool:
    return bool(_OTHER_WORK.search(Path(program).name))


def unchecked_options(program: str | None, folders: Sequence[Path], given: Container[str]) -> Iterator[str]:
    """A sentence for each call with options that are not among the `given` flags. The program is only parsed."""
    names = (program, Path(program).name) if program else ()
    path = next((path for folder in folders for name in names if os.path.isfile(path := folder / name)), None)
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
