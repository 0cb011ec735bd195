"""Which of the ranks' first sights of a NaN or Inf is its origin."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple

from conformance.locate import Phase


class When(NamedTuple):
    # Inference comes first, and has steps of its own.
    is_training: bool
    step: int


class Standing(IntEnum):
    ALARM = 0
    # An fp16 overflow in forward, before and after a loss scaler has skipped its step.
    UNDECIDED = 1
    SKIPPED = 2
    # Handed to a collective. That is no alarm, but tells who is the origin of one that follows.
    SENT = 3


@dataclass(frozen=True)
class Nonfinite:
    """Where a NaN or Inf first appeared."""

    step: int
    rank: int
    # As `named_modules()` gives it on that rank. The model itself, which answers for its batch and its loss, is "".
    module: str
    phase: Literal["forward", "backward", "optimizer"]
    tensor: str
    value: Literal["NaN", "Inf", "-Inf"]
    remark: str = ""

    def __str__(self) -> str:
        module = f"module {self.module}" if self.module else "the model itself"
        place = f"step {self.step}, rank {self.rank}, {module}, {self.phase}: {self.tensor}"
        return f"{self.value} at {place}" + (f" ({self.remark})" if self.remark else "")


class Position(NamedTuple):
    """A place in a step. What a value has spread to is greater than where it came from, on any rank."""

    phase: Phase
    # Negative in backward.
    stage: int
    # Ranks of one stage make the same collectives, though they may call different experts between two.
    collectives: int
    moment: int


class Suspect(NamedTuple):
    when: When
    position: Position
    standing: Standing
    found: Nonfinite


def origin(suspects: Iterable[Suspect]) -> Suspect | None:
    """A rank's later word on a step replaces its earlier one."""
    latest = {(each.when, each.found.rank, each.standing == Standing.SENT): each for each in suspects}
    ordered = sorted(latest.values(), key=lambda each: (each.when, each.position, each.found.rank))
    firsts = {each.when: each for each in reversed(ordered) if each.standing != Standing.SENT}
    for when, first in sorted(firsts.items()):
        if first.standing == Standing.SKIPPED:
            # No loss scale acts on forward, so one that comes again is there to stay.
            following = firsts.get(When(when.is_training, when.step + 1))
            if following is None or following.position.phase > Phase.FORWARD:
                continue
            first = first._replace(standing=Standing.ALARM)
        earliest = next(each for each in ordered if each.when == when)
        if earliest.standing == Standing.SENT and _could_reach(earliest.position, first.position):
            return first._replace(found=replace(first.found, rank=earliest.found.rank))
        return first
    return None


def _could_reach(sent: Position, seen: Position) -> bool:
    return abs(sent.stage) == abs(seen.stage) and sent.collectives < seen.collectives
