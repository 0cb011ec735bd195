"""Sorts a command's flags into those that the check follows, passes over, or names as not modelled."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from conformance.job import unmodelled
from conformance.job.catalog import MODELLED, OVERRIDING
from conformance.job.errors import ImpossibleJob, JobError
from conformance.job.report import Unmodelled
from conformance.job.shell.unresolved import assumed, is_only_marks, is_resolved, place, shown
from conformance.job.values import UnmodelledValue
from mindspeed_npu.megatron.flags.idle import IDLE, describe_idle, idle_among
from mindspeed_npu.megatron.flags.models import implied_by_script
from mindspeed_npu.megatron.flags.refused import REFUSED, explain_unsupported, unsupported

_KNOWN = (*MODELLED, *unmodelled.NOT_MODELLED, *unmodelled.PASSED, *IDLE, *REFUSED)
# As argparse sees it, a word with a space is a value, unless that space follows an equals sign.
_FLAG = re.compile(r"(--[^\s=]+|-[A-Za-z][^\s=]*)(?:=(.*))?", re.DOTALL)
# Published scripts leave these to be filled in, and the check reads no file and opens no address.
_NAMES_A_PLACE = re.compile(
    r"--(save|load|pretrained-checkpoint|tokenizer-(model|type)|output-prefix|wandb-.*"
    r"|.*[-_](path|dir|file|addr|address))"
)
_PLACEHOLDER = "<[^<>]*>"
_NEAR, _VERY_NEAR = 0.8, 0.92


@dataclass
class Flags:
    # Every flag, with its last values.
    given: dict[str, list[str]] = field(default_factory=dict)
    # By the `target` of a flag in the catalog.
    values: dict[str, Any] = field(default_factory=dict)
    modelled: list[str] = field(default_factory=list)
    # Enough to describe the same job again, with no paths or keys among them.
    replay_words: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    not_modelled: dict[str, Unmodelled] = field(default_factory=dict)
    # What may change the flags and could not be read, each with its line.
    unresolved: list[str] = field(default_factory=list)
    # Why the real job would stop at start-up.
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    world_size_assumed: bool = False

    @property
    def partial(self) -> list[str]:
        left_out = [flag.flag for flag in self.not_modelled.values() if flag.changes_computation]
        return [*left_out, *dict.fromkeys(self.unresolved)]

    def leave_out(self, flag: str, reason: str, *, changes: bool, suggestion: str | None = None) -> None:
        self.not_modelled[flag] = Unmodelled(flag, changes, reason, suggestion)


def sort_flags(words: Sequence[str], notes: Sequence[str] = ()) -> Flags:
    flags, problems = Flags(notes=list(notes)), list[str]()
    for flag, arguments in _split(words, flags):
        if flag:
            flags.given.pop(flag, None)
            flags.given[flag] = arguments
        elif arguments:
            problems.append(f"{shown(arguments[0])!r} belongs to no flag")
    if not flags.given:
        raise JobError("there are no flags to check; give Megatron's after --, or @FILE for a launch script")
    gaps = unsupported(flags.given)
    for name, gap in gaps.items():
        flags.leave_out(name, f"mindspeed_npu lacks {gap.what}", changes=True)
    flags.refusals += explain_unsupported(gaps)
    if "mindspeed_llm_spec" in implied_by_script(flags.given):
        flags.modelled.append("--spec")
        flags.replay_words += ["--spec", *flags.given["--spec"]]
    settled = {*flags.modelled, *(name.partition(" ")[0] for name in gaps)}
    for flag, arguments in sorted(flags.given.items(), key=lambda given: given[0] in OVERRIDING):
        try:
            if flag not in settled:
                _sort(flag, _without_placeholder(flag, arguments, flags), flags)
        except ImpossibleJob as error:
            problems.append(str(error))
    if problems:
        raise ImpossibleJob("\n".join([*flags.refusals, *problems, *flags.unresolved]), flags.partial)
    if idle := idle_among(flags.given):
        flags.notes.append(describe_idle(idle))
    return flags


def _split(words: Sequence[str], flags: Flags) -> Iterator[tuple[str, list[str]]]:
    """Each flag with its values. A word in doubt counts as what it would be had nothing unread changed it."""
    flag, arguments = "", list[str]()
    for word in words:
        text = word if is_resolved(word) or (likely := assumed(word)) is None else likely
        is_awaited = not arguments and not _is_switch(flag)
        if found := _FLAG.fullmatch(text):
            yield flag, arguments
            flag, arguments = found[1], [] if found[2] is None else [found[2]]
            is_value = bool(arguments)
        elif is_value := is_resolved(word) or is_awaited or text not in ("", word):
            arguments.append(text or word)
        # A word of which nothing is known may hold any number of flags, even where a path is due.
        is_open = is_only_marks(word) and not assumed(word) and not re.match(_PLACEHOLDER, shown(word))
        is_path = is_value and _NAMES_A_PLACE.fullmatch(flag) and not is_open
        if not is_resolved(word) and not is_path:
            flags.unresolved.append(f"{place(word)}: {shown(word)} cannot be resolved, and may change the flags")
    yield flag, arguments


def _is_switch(flag: str) -> bool | None:
    """None if the flag is unknown."""
    if flag in MODELLED:
        return MODELLED[flag].parse is None
    if row := IDLE.get(flag) or REFUSED.get(flag):
        return row.is_switch(flag)
    if effect := unmodelled.NOT_MODELLED.get(flag):
        return effect.is_switch
    return flag in unmodelled.PASSED_SWITCHES if flag in unmodelled.PASSED else None if flag else True


def _without_placeholder(flag: str, arguments: list[str], flags: Flags) -> list[str]:
    written = shown(" ".join(arguments))
    if stray := next((word for word in arguments if word.startswith("#") or word.isspace() or word == "\\"), None):
        raise ImpossibleJob(
            f"{flag} is followed by the word {stray!r}, which Megatron refuses. A shell passes on a # inside "
            "quotes, and a space after a backslash"
        )
    if not _NAMES_A_PLACE.fullmatch(flag) or _is_switch(flag):
        return arguments
    is_list = flag.endswith("data-path") and not re.search(r"(?i)\b(your|path to) ", written)
    placeholder = re.search(_PLACEHOLDER, written)
    if placeholder and any(placeholder[0] in note for note in flags.notes):
        pass  # The reader of the script has named its line.
    elif not all(map(is_resolved, arguments)):
        flags.notes.append(f"{flag} is {written}, which cannot be resolved")
    elif not written or placeholder or (" " in written and not is_list):
        flags.notes.append(f"{flag} is {written!r}: fill it in before you launch")
    return [written or "?"]


def _sort(flag: str, arguments: list[str], flags: Flags) -> None:
    written, is_switch = shown(" ".join(arguments)), _is_switch(flag)
    takes_list = flag in unmodelled.LISTS or (flag in MODELLED and MODELLED[flag].takes_list)
    takes_list = takes_list or (flag in IDLE and not IDLE[flag].is_megatrons)
    if is_switch and arguments:
        raise ImpossibleJob(f"{flag} takes no value, but is followed by {written!r}")
    if is_switch is False and len(arguments) != 1 and not (takes_list and arguments):
        raise ImpossibleJob(f"{flag} needs one value, but has {repr(written) if arguments else 'none'}")
    _follow(flag, arguments, flags) if flag in MODELLED else _set_aside(flag, arguments, flags)


def _follow(name: str, arguments: list[str], flags: Flags) -> None:
    flag, written = MODELLED[name], shown(" ".join(arguments))
    if unresolved := next((word for word in arguments if not is_resolved(word)), None):
        if flag.size_only or flag.is_data:
            return
        raise JobError(
            f"{place(unresolved)}: {name} cannot be resolved: it is {written}. Give `{name} VALUE` after the file"
        )
    try:
        parsed = [flag.parse(argument) for argument in arguments] if flag.parse else [flag.constant]
    except UnmodelledValue as value:
        suggestion = value.suggestion and f"{name} {value.suggestion}"
        flags.leave_out(name, f"the check lacks {written}, and runs without it", changes=True, suggestion=suggestion)
    except ValueError as error:
        raise ImpossibleJob(f"{name} must be {error}, not {written!r}") from None
    else:
        flags.values[flag.target] = parsed if flag.takes_list else parsed[0]
        (flags.passed_over if flag.is_data else flags.modelled).append(name)
        if not _NAMES_A_PLACE.fullmatch(name):
            flags.replay_words += [name, *arguments]


def _set_aside(flag: str, arguments: list[str], flags: Flags) -> None:
    if flag in unmodelled.RELAXING:
        flags.replay_words += [flag, *filter(is_resolved, arguments)]
    if flag in unmodelled.PASSED or flag in IDLE or arguments == [unmodelled.NEUTRAL_VALUES.get(flag)]:
        flags.passed_over.append(flag)
    elif effect := unmodelled.NOT_MODELLED.get(flag):
        flags.leave_out(flag, effect.reason, changes=effect.changes_computation)
    elif not is_resolved(flag):
        flags.leave_out(shown(flag), "its name cannot be resolved", changes=True)
    elif flag.startswith(unmodelled.PASSED_FAMILIES) and not _nearest(flag, _VERY_NEAR):
        flags.passed_over.append(flag)
    else:
        flags.leave_out(flag, "it is unknown, and so is its effect", changes=True, suggestion=_nearest(flag, _NEAR))


def _nearest(flag: str, likeness: float) -> str | None:
    spelled = "--" + flag.lstrip("-").lower().replace("_", "-")
    return next(iter(get_close_matches(spelled, _KNOWN, 1, likeness)), None)
