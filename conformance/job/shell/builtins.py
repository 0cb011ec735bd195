"""The commands that change the shell's own state, and the few programs whose output follows from their arguments."""

import os.path
import re

from conformance.job.shell.arithmetic import calculate, evaluate
from conformance.job.shell.conditions import single_brackets
from conformance.job.shell.state import FALSE, FOLDER, OUTPUT, TRUE, State, status
from conformance.job.shell.syntax import NAME
from conformance.job.shell.unresolved import assumed, derived, doubted, is_only_marks, is_resolved, mark, place


def follow(words: list[str], state: State) -> str | None:
    """The command's status, or None if it is no builtin."""
    unknown, (name, *arguments) = mark(words[0], state.place), words
    match words:
        case ["true" | ":" | "false", *_]:
            return status(name != "false")
        case ["test", *operands] | ["[", *operands, "]"]:
            return derived("[ ]", state.place, single_brackets, *operands)
        case ["let", *expressions] if expressions:
            values = [calculate(expression, state) for expression in expressions]
            return derived("let", "", lambda value: status(value != "0"), values[-1])
        case ["echo", *_]:
            write(unknown if re.fullmatch("-[neE]+", "".join(arguments[:1])) else " ".join(arguments) + "\n", state)
        case ["pwd"]:
            write(state.text(FOLDER) + "\n", state)
        case ["cd" | "pushd" | "popd", *_]:
            write(unknown if name != "cd" or "-" in arguments else "", state)
            return _change_folder([word for word in arguments if word != "--"] if name == "cd" else [], state)
        case ["set", *_]:
            _set(arguments, state)
        case ["shift", *count] if re.fullmatch("[0-9]{0,4}", "".join(count)):
            values, dropped = state.get("@") or [], int("".join(count) or 1)
            if doubts := list(filter(is_only_marks, values[:dropped])):
                state.set("@", [doubted(value, "$@", place(doubts[0])) for value in values[dropped:] or [""]])
                return unknown
            state.set("@", values[dropped:] if dropped <= len(values) else values)
            return status(dropped <= len(values))
        case ["unset", *names] if all(word == "-v" or word.isidentifier() for word in names):
            for variable in filter(str.isidentifier, names):
                if any(variable in scope for scope in state.scopes[1:]) or state.get(f"{variable}()"):
                    state.give_up(f"unsetting the local variable or function {variable}")
                state.set(variable, None)
        case ["printf" | "wait" | "trap", *_] if not re.match(
            r"-[vp]|.* (DEBUG|ERR|RETURN)", " ".join(arguments), re.S
        ):
            write(unknown, state)
            return unknown
        case ["read" | "mapfile" | "readarray" | "getopts" | "printf", *_]:
            for word in arguments[:2] if name == "printf" else arguments:
                if found := re.fullmatch(rf"(?:-[a-z]{{0,9}}?[av])?({NAME})(\[.*)?", word):
                    state.set(found[1], [mark(f"${found[1]}", state.place)])
                elif is_only_marks(word):
                    state.doubt_all()
            return FALSE if name == "getopts" and len(arguments) == 2 and not state.get("@") else unknown
        case ["command", "-v" | "-V", *_]:
            return None
        case ["shift" | "unset" | "wait" | "trap" | "shopt" | "enable" | "builtin" | "command" | "coproc", *_]:
            state.give_up(f"this `{name}`")
        case _:
            return None
    return TRUE


def write(text: str, state: State) -> None:
    if captured := state.get(OUTPUT):
        state.set(OUTPUT, [captured[0] + text])


def output(folder: str, *words: str) -> str | None:
    match words:
        case ["dirname" | "basename" as name, path] if re.fullmatch("(?!-)(?!.*//).*[^/]", path):
            return (os.path.dirname(path) or "." if name == "dirname" else os.path.basename(path)) + "\n"
        case ["realpath", path] | ["readlink", "-f", path] if path and os.path.exists(os.path.join(folder, path)):
            return os.path.realpath(os.path.join(folder, path)) + "\n"
        case ["expr", *terms] if re.fullmatch(r"(0|[1-9][0-9]{0,8})( [-+*/%] [1-9][0-9]{0,8}){0,3}", " ".join(terms)):
            return None if " " in "".join(terms) else evaluate(" ".join(terms)) + "\n"
    return None


def _change_folder(arguments: list[str], state: State) -> str:
    def joined(folder: str, *names: str) -> str | None:
        is_plain = len(names) == 1 and not names[0].startswith("-") and not state.get("CDPATH")
        return os.path.normpath(os.path.join(folder, names[0])) if is_plain else None

    folder = derived("$PWD", state.place, joined, state.text(FOLDER), *arguments)
    # A folder that is not here may be where the job runs.
    folder = folder if os.path.isdir(assumed(folder) or "") else doubted(folder, "$PWD", state.place)
    for name in (FOLDER, "PWD"):
        state.set(name, [folder])
    return TRUE if is_resolved(folder) else mark("cd", state.place)


def _set(arguments: list[str], state: State) -> None:
    while arguments and re.fullmatch("[-+][a-zA-Z]*", arguments[0]):
        sign, *letters = list(arguments.pop(0))
        for letter in letters:
            option = arguments.pop(0) if letter == "o" and arguments else letter
            option = {"errexit": "e", "nounset": "u"}.get(option, option)
            if option in ("e", "u"):
                state.set(f"-{option}", [status(sign == "-")])
            elif option not in ("x", "v", "a", "m", "E", "xtrace", "verbose", "allexport", "errtrace", "pipefail"):
                state.give_up("this option of `set`")
    if arguments:
        if re.match("\0|[-+](?!-$)", arguments[0]):
            state.give_up("this `set`")
        state.set("@", arguments[arguments[0] == "--" :])
