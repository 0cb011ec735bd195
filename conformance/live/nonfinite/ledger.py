"""Judges one rank's non-finite tensors in the order in which they were made. Masks and skipped steps are no alarm."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from conformance.live.nonfinite.readings import Extremes
from conformance.live.nonfinite.sights import Sight
from conformance.live.nonfinite.suspects import Nonfinite, Standing, Suspect
from conformance.locate import Phase

# By then a scaler has halved any sensible loss scale to less than 1, so the scale is not the cause.
MOST_SKIPS = 64

Pass = Literal["forward", "backward", "optimizer"]


class Ledger:
    _sent: Suspect | None
    _was_skipped: bool

    def __init__(self, post: Callable[[Suspect], None]) -> None:
        self._post = post
        # Modules and tensors whose -Inf did no harm. A module's weights have the tensor "".
        self.masks: dict[tuple[str, str], None] = {}
        self.skips = 0
        self.last_overflow: Nonfinite | None = None
        self._skips_in_a_row = 0
        self._knows_masks = False
        self._begin_step()

    def see(self, sight: Sight, extremes: Extremes) -> None:
        value, phase = _value(extremes), sight.position.phase
        if value == "-Inf" and self._may_be_mask(sight, extremes[1]):
            return
        if _pass_of(phase) in self._firsts:
            return
        if phase == Phase.FORWARD and (overflow := self._overflow_behind(sight)):
            sight, value = overflow, "-Inf"
        self._firsts[_pass_of(phase)] = _suspect(sight, value), sight.may_be_skipped
        self._decide()

    def see_sent(self, sight: Sight, extremes: Extremes) -> None:
        if self._sent is None and (value := _value(extremes)) != "-Inf":
            self._sent = _suspect(sight, value)._replace(standing=Standing.SENT)
            self._post(self._sent)

    def update_ends(self) -> None:
        self._was_updated = True
        self._decide()

    def update_was_skipped(self, _: Extremes) -> None:
        if not self._was_skipped:
            self._was_skipped, self.skips, self._skips_in_a_row = True, self.skips + 1, self._skips_in_a_row + 1

    def step_ends(self) -> None:
        self._decide(is_over=True)
        if not self._firsts:
            self.masks.update(self._negative)
            self._knows_masks = True
        elif self._was_skipped or not self._posted:
            self.last_overflow = next(iter(self._firsts.values()))[0].found
        if not self._was_skipped:
            self._skips_in_a_row = 0
        self._begin_step()

    def _begin_step(self) -> None:
        self._firsts: dict[Pass, tuple[Suspect, bool]] = {}
        self._negative: dict[tuple[str, str], None] = {}
        # By moment, the -Inf that does not look like a mask.
        self._unexplained: dict[int, Sight] = {}
        # A tensor that is seen again has the same greatest value. These lead from there to its first moment.
        self._first_moments: dict[float, int] = {}
        self._seen_before: dict[int, int] = {}
        self._sent = None
        self._posted: Suspect | None = None
        self._was_updated = self._was_skipped = False

    def _may_be_mask(self, sight: Sight, greatest: float) -> bool:
        place, phase = (sight.module, sight.tensor), sight.position.phase
        if phase == Phase.WEIGHTS:
            self.masks[sight.module, ""] = None
        if phase in (Phase.BACKWARD, Phase.GRADIENTS):
            return False
        if place in self.masks or (sight.module, "") in self.masks:
            return True
        if phase == Phase.UPDATE or sight.is_mask is False:
            return False
        self._negative[place] = None
        if greatest != 0 and not sight.is_mask:
            moment = sight.position.moment
            self._unexplained.setdefault(moment, sight)
            if (first := self._first_moments.setdefault(greatest, moment)) < moment:
                self._seen_before[moment] = first
        return True

    def _overflow_behind(self, sight: Sight) -> Sight | None:
        """The first -Inf that sound steps did not have. Before those, the start of the chain that leads to `sight`."""
        moment = sight.position.moment
        if self._knows_masks and self._unexplained:
            return next(iter(self._unexplained.values()))
        while (earlier := self._seen_before.get(moment, moment - 1)) in self._unexplained:
            moment = earlier
        return self._unexplained.get(moment)

    def _decide(self, is_over: bool = False) -> None:
        suspect = next(filter(None, (self._judged(*first, is_over) for first in self._firsts.values())), None)
        if suspect not in (None, self._posted) and not (self._posted and self._posted.standing == Standing.ALARM):
            self._posted = suspect
            self._post(suspect)

    def _judged(self, suspect: Suspect, may_be_skipped: bool, is_over: bool) -> Suspect | None:
        if not may_be_skipped:
            return suspect
        if suspect.found.phase == "forward":
            if suspect.found.value == "NaN" or (is_over and not self._was_skipped) or "optimizer" in self._firsts:
                return suspect
            return suspect._replace(standing=Standing.SKIPPED if self._was_skipped else Standing.UNDECIDED)
        if not self._was_skipped:
            return suspect if "optimizer" in self._firsts or (is_over and self._was_updated) else None
        if self._skips_in_a_row < MOST_SKIPS:
            return None
        remark = f"the loss scaler has skipped {self._skips_in_a_row} steps in a row"
        return suspect._replace(found=replace(suspect.found, remark=remark))


def _value(extremes: Extremes) -> Literal["NaN", "Inf", "-Inf"]:
    return "NaN" if any(map(math.isnan, extremes)) else "Inf" if extremes[1] == math.inf else "-Inf"


def _pass_of(phase: Phase) -> Pass:
    return "forward" if phase <= Phase.FORWARD else "optimizer" if phase == Phase.UPDATE else "backward"


def _suspect(sight: Sight, value: Literal["NaN", "Inf", "-Inf"]) -> Suspect:
    where = sight.when.step, sight.rank, sight.module, _pass_of(sight.position.phase), sight.tensor
    return Suspect(sight.when, sight.position, Standing.ALARM, Nonfinite(*where, value, sight.remark))
