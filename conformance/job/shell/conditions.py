"""The status of `test`, `[ ]` and `[[ ]]`. A test of files is unknown: the job runs on another machine."""

import operator
import re
from itertools import groupby

from conformance.job.shell.arithmetic import calculate
from conformance.job.shell.state import FALSE, TRUE, State, status
from conformance.job.shell.syntax import Node
from conformance.job.shell.unresolved import assumed, derived, mark
from conformance.job.shell.words import Expander

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SIGNS = {"!", "(", ")", "-a", "-o"}


def single_brackets(*words: str) -> str | None:
    """How `[ ]` reads its words depends on their count: `[ -n ]` is true."""
    match words:
        case []:
            return FALSE
        case [value]:
            return status(value)
        case [left, "=" | "==" | "!=" as sign, right]:
            return status((left == right) != (sign == "!="))
        case [left, sign, right] if sign in _NUMERIC:
            are_numbers = all(re.fullmatch(r" *[-+]?[0-9]{1,18} *", number) for number in (left, right))
            return status(_NUMERIC[sign](int(left), int(right))) if are_numbers else "2"
        case ["-n" | "-z" as sign, value]:
            return status(bool(value) == (sign == "-n"))
        case ["!", *rest] if len(rest) < 4 and not _SIGNS.intersection(rest):
            outcome = single_brackets(*rest)
            return {TRUE: FALSE, FALSE: TRUE}.get(outcome or "", outcome)
        case [first, _] if not re.fullmatch("-[a-zA-Z]|!", first):
            return "2"
        case [_, _, _, "-a" | "-o" as joiner, _, _, _] if not _SIGNS.intersection(words[:3] + words[4:]):
            sides = {single_brackets(*words[:3]), single_brackets(*words[4:])}
            return status(sides == {TRUE} if joiner == "-a" else TRUE in sides) if sides <= {TRUE, FALSE} else None
    return None


def double_brackets(nodes: list[Node], expand: Expander, state: State) -> str:
    texts = [node.text for node in nodes]
    if "=~" in texts or "(" in texts:
        return mark("[[ ]]", state.place)
    for joiner, decisive in (("||", TRUE), ("&&", FALSE)):
        if joiner in texts:
            outcomes = []
            for is_joiner, term in groupby(nodes, lambda node: node.text == joiner):  # noqa: B023
                if not is_joiner and decisive not in outcomes:
                    outcomes.append(double_brackets(list(term), expand, state))
            guess = decisive if decisive in map(assumed, outcomes) else outcomes[-1]
            return decisive if decisive in outcomes else derived("[[ ]]", "", lambda *all: all[0], guess, *outcomes)
    match texts:
        case ["!", _, *_]:
            return negated(double_brackets(nodes[1:], expand, state))
        case [_] | ["-n" | "-z", _]:
            return derived("[[ ]]", state.place, single_brackets, *texts[:-1], expand.string(nodes[-1]))
        case [_, "=" | "==" | "!=" as sign, _]:
            outcome = expand.matches(expand.string(nodes[0]), nodes[2])
            return negated(outcome) if sign == "!=" else outcome
        case [_, sign, _] if sign in _NUMERIC:
            left, right = (calculate(expand.string(node), state) for node in nodes[::2])
            return derived("[[ ]]", state.place, single_brackets, left, sign, right)
    return mark("[[ ]]", state.place)


def negated(outcome: str) -> str:
    return derived("!", "", lambda value: status(value != TRUE), outcome)
