"""Picks the call of each operator that is checked."""

from collections import defaultdict
from dataclasses import dataclass

from conformance.steps import Steps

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
    def __init__(self, every: int, steps: Steps) -> None:
        self.every, self._steps = every, steps
        self._turns: defaultdict[str, _Turn] = defaultdict(_Turn)

    @property
    def step(self) -> int:
        return self._steps.step

    def wants(self, name: str, rank: int) -> bool:
        """Counts a call. From the chosen one on, every call is wanted until one is `taken`."""
        turn, step = self._turns[name], self._training_step()
        if turn.step != step:
            turn.step, turn.calls, turn.calls_in_last_step = step, 0, turn.calls
        index, turn.calls = turn.calls, turn.calls + 1
        if not self._steps.finished:
            # There may never be an optimizer, so calls stand in for steps.
            return index >= turn.taken * self.every + _position(turn.taken, self.every)
        if step == turn.due:
            return index >= _position(turn.taken + rank, turn.calls_in_last_step)
        return step > turn.due

    def taken(self, name: str) -> None:
        turn, step = self._turns[name], self._training_step()
        turn.taken += 1
        turn.due = step + self.every - (step - 1) % self.every

    def _training_step(self) -> int:
        return 1 if self._steps.inference else self.step


def _position(turn: int, calls: int) -> int:
    return int(turn * _GOLDEN_RATIO % 1 * calls)
