"""The shell's own commands, as far as they set variables or hold further code."""

import re

from conformance.job.shell.arithmetic import calculate
from conformance.job.shell.unresolved import unknown
from conformance.job.shell.variables import Variables

PRINTERS = ("echo", "printf", "logger")
_SHELLS = ("bash", "sh", "zsh")


def follow(name: str, arguments: list[str], variables: Variables, place: str) -> bool:
    """Sets what the command would set. False if it is none that sets anything."""
    match [name, *arguments]:
        case ["let", *expressions]:
            for expression in expressions:
                calculate(expression, variables)
        case ["read" | "mapfile" | "readarray", *_] | ["printf", "-v", *_]:
            for variable in filter(str.isidentifier, arguments[:2] if name == "printf" else arguments):
                variables.set(variable, [unknown(f"${variable}, which is set at {place}")])
        case ["set", "--", *words]:
            variables.set("@", words)
        case ["shift", *count] if "".join(count).isdecimal() or not count:
            variables.set("@", (variables.get("@") or [])[int("".join(count) or 1) :])
        case _:
            return False
    return True


def code_in(words: list[str]) -> str | None:
    """What `eval` or `bash -c`, perhaps behind srun or docker, would run."""
    if words[0] == "eval":
        return " ".join(words[1:])
    for shell, option, code in zip(words, words[1:], words[2:], strict=False):
        if shell.rpartition("/")[2] in _SHELLS and re.fullmatch(r"-[a-z]*c", option) and words[0] not in PRINTERS:
            return code
    return None
