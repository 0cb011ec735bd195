"""Sorts a command's flags into those that the check follows, passes over, or names as not modelled."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from conformance.job import unmodelled
from conformance.job.catalog import MODELLED
from conformance.job.errors import JobError
from conformance.job.report import Unmodelled
from conformance.job.shell.unresolved import is_only_marks, is_resolved, shown
from conformance.job.values import UnmodelledValue
from mindspeed_npu.megatron.flags.refused import explain_lacking, lacking

_PASSED = (*unmodelled.PASSED_SWITCHES, *unmodelled.PASSED_WITH_VALUES)
_KNOWN = (*MODELLED, *unmodelled.NOT_MODELLED, *_PASSED)
_FLAG = re.compile(r"--.|-[A-Za-z]")
_NEAR, _VERY_NEAR = 0.8, 0.92


@dataclass
class Flags:
    # By the `target` of a flag in the catalog.
    values: dict[str, Any] = field(default_factory=dict)
    modelled: list[str] = field(default_factory=list)
    # Enough to describe the same job again, with no paths or keys among them.
    replay_words: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    not_modelled: dict[str, Unmodelled] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    world_size_assumed: bool = False

    def leave_out(self, flag: str, reason: str, *, changes: bool, suggestion: str | None = None) -> None:
        self.not_modelled[flag] = Unmodelled(flag, changes, reason, suggestion)


def sort_flags(words: Sequence[str], *, has_unread_files: bool = False) -> Flags:
    """`has_unread_files`: a variable that seems unset may have been set where nobody could look."""
    flags = Flags()
    latest: dict[str, list[str]] = {}
    for flag, arguments in _split(words):
        arguments, loose = _own_arguments(flag, arguments)
        for word in loose:
            if not is_resolved(word) or has_unread_files:
                flags.leave_out(shown(word), "it cannot be resolved, and may hold flags", changes=True)
            else:
                flags.notes.append(f"{shown(word)} is not set, so it adds no flags")
        if flag:
            latest.pop(flag, None)
            latest[flag] = arguments
    if not latest:
        raise JobError("there are no flags to check; give Megatron's after --, or @FILE for a launch script")
    problems = []
    for flag, arguments in latest.items():
        try:
            _follow(flag, arguments, flags) if flag in MODELLED else _set_aside(flag, arguments, flags)
        except JobError as error:
            problems.append(str(error))
    if problems:
        raise JobError("\n".join(problems))
    flags.notes += [f"the real job will not start with {line}" for line in explain_lacking(lacking(latest))]
    return flags


def _split(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    flag, arguments = "", list[str]()
    for word in words:
        if _FLAG.match(word):
            yield flag, arguments
            flag, equals, value = word.partition("=")
            flag, *arguments = [flag, value] if equals and " " not in flag else word.split()
        elif word or (flag in MODELLED and MODELLED[flag].parse is str and not arguments):
            arguments.append(word)
    yield flag, arguments


def _own_arguments(flag: str, arguments: list[str]) -> tuple[list[str], list[str]]:
    """A flag's values, and the unresolved words after them, which stand for further flags or for nothing."""
    if flag.endswith("data-path"):
        return arguments, []
    if flag in MODELLED:
        is_switch = MODELLED[flag].parse is None
    else:
        effect = unmodelled.NOT_MODELLED.get(flag)
        is_switch = effect.is_switch if effect else not flag or flag in unmodelled.PASSED_SWITCHES
    first = 0 if is_switch else 1
    loose = [word for word in arguments[first:] if is_only_marks(word)]
    own = arguments[:first] + [word for word in arguments[first:] if word not in loose]
    if own and not flag:
        raise JobError(f"{shown(own[0])!r} belongs to no flag")
    return own, loose


def _follow(name: str, arguments: list[str], flags: Flags) -> None:
    flag, written = MODELLED[name], shown(" ".join(arguments))
    if flag.parse is None and arguments:
        raise JobError(f"{name} takes no value, but is followed by {written!r}")
    if flag.parse and (not arguments or (len(arguments) > 1 and not flag.takes_list)):
        raise JobError(f"{name} needs one value, but has {repr(written) if arguments else 'none'}")
    if not all(map(is_resolved, arguments)):
        if not flag.size_only:
            raise JobError(f"{name} cannot be resolved: it is {written}. Give `{name} VALUE` after the file")
        flags.leave_out(name, f"its value cannot be resolved: it is {written}", changes=False)
        return
    try:
        parsed = [flag.parse(argument) for argument in arguments] if flag.parse else [flag.constant]
    except UnmodelledValue as value:
        suggestion = value.suggestion and f"{name} {value.suggestion}"
        flags.leave_out(name, f"the check lacks {written}, and runs without it", changes=True, suggestion=suggestion)
    except ValueError as error:
        raise JobError(f"{name} must be {error}, not {written!r}") from None
    else:
        flags.values[flag.target] = parsed if flag.takes_list else parsed[0]
        flags.modelled.append(name)
        flags.replay_words += [name, *arguments]


def _set_aside(flag: str, arguments: list[str], flags: Flags) -> None:
    if flag in unmodelled.RELAXING:
        flags.replay_words += [flag, *filter(is_resolved, arguments)]
    if flag in _PASSED or arguments == [unmodelled.NEUTRAL_VALUES.get(flag)]:
        flags.passed_over.append(flag)
    elif effect := unmodelled.NOT_MODELLED.get(flag):
        flags.leave_out(flag, effect.reason, changes=effect.changes_computation)
    elif not is_resolved(flag):
        flags.leave_out(shown(flag), "its name cannot be resolved", changes=True)
    elif (nearest := _nearest(flag, _VERY_NEAR)) in _PASSED:
        flags.leave_out(flag, "it is unknown", changes=False, suggestion=nearest)
    elif flag.startswith(unmodelled.PASSED_FAMILIES) and not nearest:
        flags.passed_over.append(flag)
    else:
        flags.leave_out(flag, "it is unknown, and so is its effect", changes=True, suggestion=_nearest(flag, _NEAR))


def _nearest(flag: str, likeness: float) -> str | None:
    spelled = "--" + flag.lstrip("-").lower().replace("_", "-")
    return next(iter(get_close_matches(spelled, _KNOWN, 1, likeness)), None)
