"""Counts training steps with no help from the script, and picks the call of each operator that is checked."""

import sys
import traceback
from collections import defaultdict
from dataclasses import dataclass

# Its multiples fall evenly over any number of calls, so successive checks and ranks visit different layers.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class _Turn:
    step: int = 1
    calls: int = 0
    calls_in_last_step: int = 0
    due: int = 1
    taken: int = 0


class Schedule:
    """A step is all that runs up to and including the optimizers' `step()`. The first has the number 1."""

    def __init__(self, every: int) -> None:
        self.every, self.step = every, 1
        self._turns: defaultdict[str, _Turn] = defaultdict(_Turn)
        self._stepped: set[int] = set()
        self._depth = 0
        self._outermost, self._its_frames = 0, 0

    @property
    def finished_steps(self) -> int:
        return self.step - (not self._stepped)

    def model_runs(self) -> None:
        # An optimizer that raised has never reported its end.
        self._depth = 0
        if self._stepped:
            self._advance()

    def optimizer_begins(self, optimizer: object) -> bool:
        """Returns whether this is the step's first optimizer. Those that step inside another do not count."""
        frames = sum(1 for _ in traceback.walk_stack(sys._getframe()))
        # It would be deeper in the stack if it ran inside its own `step()`, so that one has raised.
        if id(optimizer) == self._outermost and frames <= self._its_frames:
            self._depth = 0
        self._depth += 1
        if self._depth > 1:
            return False
        self._outermost, self._its_frames = id(optimizer), frames
        if id(optimizer) in self._stepped:
            self._advance()
        self._stepped.add(id(optimizer))
        return len(self._stepped) == 1

    def optimizer_ends(self) -> bool:
        """Returns whether it ran inside no other."""
        self._depth = max(self._depth - 1, 0)
        return not self._depth

    def wants(self, name: str, rank: int) -> bool:
        """Counts a call. From the chosen one on, every call is wanted until one is `taken`."""
        turn = self._turns[name]
        if turn.step != self.step:
            turn.step, turn.calls, turn.calls_in_last_step = self.step, 0, turn.calls
        index, turn.calls = turn.calls, turn.calls + 1
        if not self.finished_steps:
            # There may never be an optimizer, so calls stand in for steps.
            return index >= turn.taken * self.every + _position(turn.taken, self.every)
        if self.step == turn.due:
            return index >= _position(turn.taken + rank, turn.calls_in_last_step)
        return self.step > turn.due

    def taken(self, name: str) -> None:
        turn = self._turns[name]
        turn.taken += 1
        turn.due = self.step + self.every - (self.step - 1) % self.every

    def _advance(self) -> None:
        self.step += 1
        self._stepped.clear()


def _position(turn: int, calls: int) -> int:
    return int(turn * _GOLDEN_RATIO % 1 * calls)
