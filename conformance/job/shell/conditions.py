"""`test`, `[ ]` and `[[ ]]`. None stands for an outcome that cannot be known without running the script."""

import operator
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import groupby

from conformance.job.shell.unresolved import is_unknown, without_unset

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def holds(words: list[str], *, patterns: bool) -> bool | None:
    """`patterns`: the right side of a comparison is a pattern, as in `[[ ]]`."""
    for joiners, combine in ((("||", "-o"), any_of), (("&&", "-a"), all_of)):
        if any(word in joiners for word in words[1:]):
            terms = [list(term) for is_joiner, term in groupby(words, joiners.__contains__) if not is_joiner]
            return combine(holds(term, patterns=patterns) for term in terms)
    if len(words) > 1 and words[0] == "!":
        return negation(holds(words[1:], patterns=patterns))
    if any(is_unknown(word) or word.startswith("(") or word.endswith(")") for word in words):
        return None
    match [without_unset(word) for word in words]:
        case [value] | ["-n", value]:
            return bool(value)
        case ["-z", value]:
            return not value
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if patterns else left == right) != (sign == "!=")
        case [left, sign, right] if sign in _NUMERIC and all(n.removeprefix("-").isdecimal() for n in (left, right)):
            return bool(_NUMERIC[sign](int(left), int(right)))
    return None


def matches(value: str, pattern: str) -> bool | None:
    return None if is_unknown(value + pattern) else fnmatchcase(without_unset(value), without_unset(pattern))


def negation(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def any_of(outcomes: Iterable[bool | None]) -> bool | None:
    seen = set(outcomes)
    return True if True in seen else None if None in seen else False


def all_of(outcomes: Iterable[bool | None]) -> bool | None:
    return negation(any_of(map(negation, outcomes)))
