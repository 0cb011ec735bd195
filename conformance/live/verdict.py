"""Holds the results in a case to the gate's comparators, and keeps what they found."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from conformance.bounds import Bounded
from conformance.compare import Mismatch, assert_identical, assert_within
from conformance.live.sampling import finite
from conformance.run import evidence

NOT_FINITE = "NaN or Inf in the operands"


@dataclass
class Verdict:
    compared: list[str] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)
    # Why something was left out.
    passed_over: set[str] = field(default_factory=set)
    # None while only bits were compared.
    worst_share_of_bound: float | None = None

    def identical(self, name: str, actual: Tensor | None, expected: Tensor, *, any_nan: bool = False) -> None:
        self._compare(name, lambda: assert_identical(name, actual, expected, any_nan=any_nan))

    def within(self, name: str, actual: Tensor | None, oracle: Tensor, bound: Bounded, like: Tensor) -> None:
        """`actual` must have the dtype of `like`."""
        self._compare(name, lambda: assert_within(name, actual, oracle, bound, like.dtype, inf_as_nan=True))

    def can_judge(self, *operands: Tensor | None) -> bool:
        """A stage that is handed NaN or Inf did not make it, and equal formulas spread it differently."""
        if not (usable := finite(*operands)):
            self.passed_over.add(NOT_FINITE)
        return usable

    def _compare(self, name: str, assertion: Callable[[], None]) -> None:
        self.compared.append(name)
        earlier = evidence.take()
        try:
            assertion()
        except Mismatch as mismatch:
            self.mismatches.append(str(mismatch))
        finally:
            if (share := evidence.take().worst_share_of_bound) is not None:
                self.worst_share_of_bound = max(self.worst_share_of_bound or 0.0, share)
            evidence.current().absorb(earlier)


class JudgingThread(threading.Thread):
    """Autocast, saved-tensor hooks, the gradient mode and the default device belong to a thread. This one has none."""

    def __init__(self, judge: Callable[[Verdict], object]) -> None:
        super().__init__(name="conformance-watch", daemon=True)
        self._judge, self._verdict = judge, Verdict()
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            self._judge(self._verdict)
        except Exception as error:  # noqa: BLE001 - raised by verdict()
            self._error = error

    def verdict(self) -> Verdict:
        try:
            self.start()
        except RuntimeError:
            # Python 3.12 starts no thread at exit, when the last step's replicas are compared.
            self.run()
        else:
            self.join()
        if self._error is not None:
            raise self._error
        return self._verdict
