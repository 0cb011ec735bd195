"""Finds the training command among the user's words and files, and the world size that its launcher asks for."""

import math
import os.path
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from conformance.job.catalog import MODELLED
from conformance.job.errors import JobError
from conformance.job.shell.script import Command, Script
from conformance.job.shell.syntax import Source, read_text, tidy
from conformance.job.shell.unresolved import is_resolved, shown

# Launcher options whose product is the world size: torchrun, torch.distributed.launch, deepspeed and msrun.
_PER_NODE = ("--nproc-per-node", "--num-gpus")
_NODES = ("--nnodes", "--num-nodes")
_TOTAL = ("--worker-num",)
# The same for mpirun and srun, which count ranks only if they start no other launcher.
_TASKS = ("-np", "-n", "--ntasks")
_TASKS_PER_NODE, _TASK_NODES = "--ntasks-per-node", ("-N", "--nodes")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "msrun")
_MODULE_OPTIONS = ("-m", "--module")
_LAUNCHER_SWITCHES = ("--standalone", "--use-env", "--no-python", "-u")
_UNREMARKABLE_VARIABLES = re.compile(r".*(PATH|HOME|DIR)|PWD|USER|HOSTNAME")
# A word processor turns two hyphens into a dash.
_LONG_DASH = re.compile("^-?[\u2010-\u2015\u2212]+-?(?=[a-z])")
_BRACKETED = re.compile(r"(?<=[\s=])\([][\d*+,()]+\)[][\d*+,()]*")
_REDIRECTION = re.compile(r"(?<!\S)(\d?>|[&|]).*")


@dataclass
class Launch:
    # Those of the training program.
    words: list[str] = field(default_factory=list)
    # Each factor of the world size by the name that the script has for it. A value may be unresolved.
    world_factors: dict[str, str] = field(default_factory=dict)
    unread_files: list[str] = field(default_factory=list)
    # What else could change the flags, without leaving a mark in them. Each starts with "FILE, line N:".
    unresolved: list[str] = field(default_factory=list)
    program: str | None = None
    notes: list[str] = field(default_factory=list)

    def world_size(self) -> int | None:
        for name, value in self.world_factors.items():
            if not (value.isdecimal() and int(value) > 0):
                problem = "is no fixed count" if is_resolved(value) else "cannot be resolved"
                raise JobError(f"{name} is {shown(value) or 'empty'}, which {problem}: give --world-size")
        return math.prod(map(int, self.world_factors.values())) if self.world_factors else None


def read_launch(arguments: Sequence[str], environment: Mapping[str, str]) -> Launch:
    """Replaces each `@file` by its flags. As in Megatron, a later flag wins over an earlier one."""
    launch, words = Launch(), list[str]()
    if len(arguments) == 1 and re.search(r"\s--\w", arguments[0]) and not arguments[0].startswith("@"):
        words = _read("the command line", tidy(arguments[0]), environment, launch)
    else:
        for argument in arguments:
            if argument.startswith("@"):
                path = Path(os.path.expanduser(argument[1:]))
                words += _read(str(path), read_text(path), environment, launch)
            elif argument.endswith(".sh") and not any(word.startswith("-") for word in words):
                raise JobError(f"to read the flags of {argument}, write @{argument}")
            else:
                words.append(argument)
    words = [_LONG_DASH.sub("--", word.strip()) for word in words]
    launch.words = _without_launcher([word for word in words if word != "\\"], launch)
    launch.words = _without_world_size(launch.words, launch)
    return launch


def _without_world_size(words: list[str], launch: Launch) -> list[str]:
    """Megatron has no such flag, but people write it among the others."""
    kept, remaining = [], iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if flag in ("--world-size", "--world_size"):
            launch.world_factors = {"--world-size": value if equals else next(remaining, "")}
        else:
            kept.append(word)
    return kept


def _read(name: str, text: str, environment: Mapping[str, str], launch: Launch) -> list[str]:
    script = Script(Path(name), environment)
    first = next((line.strip() for line in text.splitlines() if line.strip()[:1] not in ("", "#", "\\")), "")
    only_flags = _LONG_DASH.sub("--", first.lstrip("\"'")).startswith("-")
    source = _parse_flags(name, text) if only_flags else Source.parse(name, text)
    if error := source.first_error():
        start = source.text(error).strip().partition("\n")[0][:40]
        raise JobError(f"{source.place(error)}: not valid shell from {start!r} on; check the quotes and brackets")
    script.follow(source)
    launch.unread_files += script.unread
    launch.notes += [f"{name} sources {path}, which could not be read" for path in script.unread]
    launch.notes += [
        f"{place}: what follows # is left out, but a shell has no comments inside a value, and would pass it to the job"
        for place in script.variables.commented
    ]
    inherited = sorted(n for n in script.variables.read_from_environment if not _UNREMARKABLE_VARIABLES.fullmatch(n))
    if inherited:
        launch.notes.append(f"{name} takes {', '.join(inherited)} from the environment")
    if only_flags:
        return script.variables.get("flags") or []
    words = _without_launcher(_training_command(name, script, launch.notes), launch)
    if not launch.world_factors and (world_size := script.variables.values.get("WORLD_SIZE")):
        launch.world_factors = {"WORLD_SIZE": world_size[0]}
    return words


def _parse_flags(name: str, text: str) -> Source:
    """As the elements of an array, flags may stand on any lines, with comments between them."""
    source = Source.parse(name, f"flags=( {text})")
    if source.first_error():
        # Such a file never went through a shell, or was cut from the end of a command.
        lines = [_BRACKETED.sub(r"'\g<0>'", _REDIRECTION.sub("", line)) for line in text.splitlines()]
        source = Source.parse(name, "flags=( " + "\n".join(lines) + "\n)")
        if source.first_error():
            broken = (n for n, line in enumerate(lines, 1) if Source.parse(name, f"flags=( {line}\n)").first_error())
            raise JobError(f"{name}, line {next(broken, len(lines))}: check the quotes and brackets")
    return source


def _training_command(name: str, script: Script, notes: list[str]) -> list[str]:
    commands: list[Command] = []
    detached: dict[str, str] = {}
    for command in script.commands:
        if commands and _LONG_DASH.sub("--", command.words[0]).startswith("--"):
            commands[-1].words.extend(command.words)
            detached.setdefault(commands[-1].place, command.place)
        else:
            commands.append(command)
    candidates = [command for command in commands if _weight(command.words)]
    if not candidates:
        return _flags_in_variables(name, script, notes)
    chosen = max(candidates, key=lambda command: _weight(command.words))
    if chosen.place in detached:
        notes.append(
            f"{detached[chosen.place]}: these flags are checked, but a shell would not pass them to the job, "
            "because the line before does not continue"
        )
    if others := [command.place for command in candidates if command.words != chosen.words]:
        notes.append(f"the command at {chosen.place} is checked, and not the other(s) at {'; '.join(others)}")
    return chosen.words


def _flags_in_variables(name: str, script: Script, notes: list[str]) -> list[str]:
    """For a file that only defines the flags, and is sourced by the script that launches."""
    values = {variable: " ".join(value or ()).split() for variable, value in script.variables.values.items()}
    groups = {variable: words for variable, words in values.items() if _weight(words) and words[0].startswith("--")}
    if not groups:
        raise JobError(f"{name} has no command or variable with Megatron's flags, such as --num-layers")
    notes.append(f"{name} launches nothing, so the flags are those in {', '.join(groups)}")
    return [word for words in groups.values() for word in words]


def _weight(words: Sequence[str]) -> int:
    return sum(_LONG_DASH.sub("--", word).partition("=")[0] in MODELLED for word in words)


def _without_launcher(words: list[str], launch: Launch) -> list[str]:
    """Drops all up to the program's name, after reading the world size from it."""
    first_flag = next((index for index, word in enumerate(words) if _weight([word])), len(words))
    if not words or words[0].startswith("-"):
        return words
    end = next((index + 1 for index in range(first_flag) if _is_program(words, index)), None)
    if end is None:
        # The program's name is in a variable or has no suffix. It is the last word that is no option's value.
        bare = (index + 1 for index in reversed(range(first_flag)) if _is_bare(words, index))
        end = next(bare, 1)
    options = {}
    for word, following in zip(words[:end], [*words[1:], ""], strict=False):
        option, equals, value = word.partition("=")
        options[option.replace("_", "-")] = value if equals else following
    if any(name in options for name in _TOTAL):
        launch.world_factors = {name: options[name] for name in _TOTAL}
    elif any(name in options for name in (*_PER_NODE, "--nnodes")):
        launch.world_factors = {name: options[name] for name in (*_PER_NODE, *_NODES) if name in options}
    elif {"mpirun", "mpiexec", "srun"} & {os.path.basename(word) for word in options}:
        if total := next((name for name in _TASKS if name in options), None):
            launch.world_factors = {total: options[total]}
        elif _TASKS_PER_NODE in options and (nodes := next((name for name in _TASK_NODES if name in options), None)):
            launch.world_factors = {name: options[name] for name in (_TASKS_PER_NODE, nodes)}
    launch.program = os.path.basename(words[end - 1])
    return words[end:]


def _is_bare(words: list[str], index: int) -> bool:
    before = words[index - 1].replace("_", "-") if index else ""
    is_value = before.startswith("-") and "=" not in before and before not in _LAUNCHER_SWITCHES
    return not (is_value or words[index].startswith("-"))


def _is_program(words: list[str], index: int) -> bool:
    is_module = index > 0 and words[index - 1] in _MODULE_OPTIONS and words[index] not in _LAUNCHERS
    return words[index].endswith(".py") or is_module
