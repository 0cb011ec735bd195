"""Finds the training command among the user's words and files, and says what about it could not be resolved."""

import math
import os.path
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from conformance.job.errors import JobError
from conformance.job.launcher import HANDS_ON, arguments_start, count_flags, is_value, likely, world_factors
from conformance.job.shell.files import holds_only_flags, read_text, refuse_damage
from conformance.job.shell.script import Command, Script
from conformance.job.shell.state import Leaving
from conformance.job.shell.syntax import Parser
from conformance.job.shell.unresolved import assumed, is_only_marks, is_resolved, place, shown

_UNREMARKABLE_VARIABLES = re.compile(r".*(PATH|HOME|DIR)|PWD|USER")
# These take some of Megatron's flags, but do not train.
_OTHER_WORK = re.compile("convert|preprocess|inference|evaluat|generat|^(grep|logger|sed)$")


@dataclass
class Launch:
    # The training program's arguments. A part that is unresolved is a mark; see shell/unresolved.py.
    words: list[str] = field(default_factory=list)
    program: str | None = None
    # What else could change the flags. Each sentence starts with "FILE, line N:".
    unresolved: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Each factor of the world size by the name that the script has for it.
    world_factors: dict[str, str] = field(default_factory=dict)

    def world_size(self) -> int | None:
        for name, value in self.world_factors.items():
            if not re.fullmatch("0*[1-9][0-9]{0,8}", assumed(value) or ""):
                problem = "is no fixed count" if is_resolved(value) else f"cannot be resolved ({place(value)})"
                raise JobError(f"{name} is {shown(value) or 'empty'}, which {problem}: give --world-size")
        return math.prod(int(likely(value)) for value in self.world_factors.values()) if self.world_factors else None


def read_launch(arguments: Sequence[str], environment: Mapping[str, str]) -> Launch:
    """Replaces each `@file` by its flags. As in Megatron, a later flag wins over an earlier one."""
    launch, words = Launch(), list[str]()
    for argument in arguments:
        if argument.startswith("@"):
            path = os.path.expanduser(argument[1:])
            words += _read(path, read_text(Path(path)), environment, launch)
        elif argument.endswith(".sh") and not any(word.startswith("-") for word in words):
            raise JobError(f"to read the flags of {argument}, write @{argument}")
        elif len(arguments) == 1 and re.search(r"\s--\w", argument):
            words += _read("the command line", argument, environment, launch)
        else:
            words.append(argument)
    launch.words = words if launch.program else _without_launcher(words, launch)
    for name, value in launch.world_factors.items():
        if not is_resolved(value) and assumed(value):
            launch.unresolved.append(f"{place(value)}: this could change {name}, taken as {assumed(value)}")
    launch.unresolved, launch.notes = list(dict.fromkeys(launch.unresolved)), list(dict.fromkeys(launch.notes))
    return launch


def _without_launcher(words: list[str], launch: Launch) -> list[str]:
    if start := arguments_start(words):
        launch.program = likely(words[start - 1])
        launch.world_factors = world_factors(words[:start]) or launch.world_factors
        if address := re.search(r"--master.addr[ =](?!<)((?:(?!-)\S+ ){2,})-", shown(" ".join(words[:start]))):
            launch.notes.append(f"the launcher's address is {address[1].strip()!r}: fill it in before you launch")
    return words[start:]


def _read(name: str, text: str, environment: Mapping[str, str], launch: Launch) -> list[str]:
    script, ending = Script(name, environment), f"{name} has no command with flags such as --num-layers: it ends"
    try:
        if holds_only_flags(text):
            # Such a file never meets a shell, so its brackets need no quotes.
            words = script.expand.words(Parser(name, text).words(end=r"[ \t\n;&|<>]|\Z"))
            refuse_damage(words, script.expand.oddities)
            launch.unresolved += script.state.unresolved
            launch.notes += script.state.notes
            return words
        script.follow(name, text)
    except Leaving as leaving:
        ending = leaving.args[1]
    except (RecursionError, ArithmeticError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else "this arithmetic is wrong"
        raise JobError(f"{script.state.place}: {cause}") from None
    launch.notes += script.state.notes
    if inherited := sorted(n for n in script.state.read_from_environment if not _UNREMARKABLE_VARIABLES.fullmatch(n)):
        launch.notes.append(f"{name} takes {', '.join(inherited)} from the environment")
    if not (command := _training_command(script, launch)):
        raise JobError(f"{ending} before any training command. See docs/verifying/launch-scripts.md")
    words = _without_launcher(command.words, launch)
    if not launch.world_factors and (world_size := script.state.scopes[0].get("WORLD_SIZE")):
        launch.world_factors = {"WORLD_SIZE": world_size[0]}
    return words


def _program(command: Command) -> str:
    return os.path.basename(likely(command.words[arguments_start(command.words) - 1]))


def _training_command(script: Script, launch: Launch) -> Command | None:
    candidates = [
        command
        for command in script.commands
        if count_flags(command.words) or re.fullmatch(r"(pre|post)train\w*\.py", _program(command))
    ]
    for command in script.commands:
        refuse_damage(command.words[: None if count_flags(command.words) else 1], script.expand.oddities)
        if (flag := likely(command.words[0])).startswith("-"):
            raise JobError(
                f"{command.place}: bash runs {flag} as a command, because the one before has ended. "
                "Look above it for a missing backslash, a comment or an empty line"
            )
    candidates = [command for command in candidates if not _OTHER_WORK.search(_program(command))] or candidates
    if not candidates:
        return None
    chosen = max(candidates, key=lambda command: count_flags(command.words))
    for command in candidates:
        launch.unresolved += command.unresolved
        if command.words != chosen.words:
            launch.unresolved.append(f"{command.place}: training may also run with other words than at {chosen.place}")
    launcher = chosen.words[: arguments_start(chosen.words)]
    names = [os.path.basename(likely(word)) for word in launcher]
    if not HANDS_ON.fullmatch(names[0]) or any(re.fullmatch(r"ssh|xargs|.*\.sh", name) for name in names):
        launch.unresolved.append(f"{chosen.place}: {shown(launcher[0])} may not pass the flags on as they are")
    for index, word in enumerate(launcher):
        if is_only_marks(word) and not is_value(launcher, index):
            launch.unresolved.append(f"{place(word)}: {shown(word)} could change the launcher or the program")
    return chosen
