"""What a contract showed besides passing. Comparators add to it; it travels from ranks and workers to the report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Saving:
    """A measured quantity without and with a feature."""

    feature: str
    what: str
    baseline: int
    measured: int

    @property
    def share(self) -> float:
        return self.measured / self.baseline


@dataclass
class Evidence:
    cases: int = 0
    # None while only bits were compared.
    worst_share_of_bound: float | None = None
    # The same by kind of bound. The limits on savings are among these, though they bound no error.
    share_by_rule: dict[str, float] = field(default_factory=dict)
    savings: list[Saving] = field(default_factory=list)
    # Events that are legal but worth knowing, such as routing flips.
    counts: dict[str, int] = field(default_factory=dict)
    # How often each reason in the module's UNSUPPORTED applied.
    unsupported: dict[str, int] = field(default_factory=dict)
    # Of a module with that list: by each operator that was asked for, the calls on data that it answered.
    calls: dict[str, int] = field(default_factory=dict)
    # Under --against: the flags that the last call of an operator stands for.
    flags: str | None = None
    # Why a search last left a case out.
    left_out: str | None = None
    # The loss at each step, by who trained: "stock", and any other name. None where it is not finite.
    losses: dict[str, list[float | None]] = field(default_factory=dict)
    smallest_case: str | None = None
    replay_token: str | None = None

    def note_error(self, share_of_bound: float) -> None:
        self.worst_share_of_bound = max(self.worst_share_of_bound or 0.0, share_of_bound)

    def note_closeness(self, rule: str, share_of_bound: float) -> None:
        self.share_by_rule[rule] = max(self.share_by_rule.get(rule, 0.0), share_of_bound)

    def count(self, what: str, times: int) -> None:
        self.counts[what] = self.counts.get(what, 0) + times

    def absorb(self, other: Evidence) -> None:
        self.cases += other.cases
        if other.worst_share_of_bound is not None:
            self.note_error(other.worst_share_of_bound)
        for rule, share in other.share_by_rule.items():
            self.note_closeness(rule, share)
        self.savings += [saving for saving in other.savings if saving not in self.savings]
        self.left_out, self.flags = other.left_out or self.left_out, other.flags or self.flags
        self.losses = other.losses or self.losses
        for own, added in (
            (self.counts, other.counts),
            (self.unsupported, other.unsupported),
            (self.calls, other.calls),
        ):
            own.update({what: own.get(what, 0) + times for what, times in added.items()})

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Evidence:
        return cls(**{**fields, "savings": [Saving(**saving) for saving in fields["savings"]]})


_current = Evidence()


def current() -> Evidence:
    return _current


def take() -> Evidence:
    """Returns what this process has gathered, and starts afresh."""
    global _current
    gathered, _current = _current, Evidence()
    return gathered
