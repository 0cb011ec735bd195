"""Drives Hypothesis: seeded, scaled to the run's depth, and with a limit on the time spent shrinking."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any, Generic, TypeVar
from unittest import SkipTest

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.errors import UnsatisfiedAssumption
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test
from hypothesis.strategies import SearchStrategy

from conformance.compare import Mismatch
from conformance.run import evidence, watchdog
from conformance.run.subject import Subject
from conformance.run.unsupported import CaseLeftOut

Case = TypeVar("Case")

SHRINK_SECONDS = 20.0
_EXAMPLES_AT_DEPTH = {"quick": 1 / 3, "default": 1.0, "deep": 20.0}
# Each emulated operator runs through Python.
_EXAMPLES_WHEN_EMULATED = 1 / 3
# Hypothesis always starts with the simplest case, so fewer than this is hardly a search.
_FEWEST_EXAMPLES = 3


def search(
    subject: Subject, check: Callable[[Case], None], cases: SearchStrategy[Case], always: Sequence[Case], examples: int
) -> None:
    """Checks the cases in `always`, then drawn ones, and raises the failure of the smallest that fails."""
    trial = _Trial(check)

    def attempt(case: Case) -> None:
        trial.run(case)

    # A listed case cannot shrink. So its failure is held back, in case a drawn one fails too.
    for case in () if subject.settings.replay_token else always:
        if trial.failure_of(case):
            break
    for _ in trial.passes():
        with _keeping_replay_token():
            _seeded(subject, _settings(subject, examples)(hypothesis.given(case=cases)(attempt)))()
        trial.raise_first_failure()


def search_machine(subject: Subject, make: Callable[[], RuleBasedStateMachine], *, examples: int, steps: int) -> None:
    """Runs a Hypothesis state machine under the same seed, depth and replay rules."""

    def counted() -> RuleBasedStateMachine:
        evidence.current().cases += 1
        watchdog.allow(0)
        return make()

    settings = hypothesis.settings(_settings(subject, examples), stateful_step_count=steps)
    with _keeping_replay_token():
        run_state_machine_as_test(_seeded(subject, counted), settings=settings)  # type: ignore[arg-type]


def search_evenly(
    subject: Subject,
    check: Callable[[Case], object],
    draw: Callable[[Random, int], Case],
    simpler: Callable[[Case], Iterable[Case]],
    examples: int,
) -> None:
    """For many crossed axes, of which Hypothesis's few and similar cases would leave most pairs out.

    `draw` is also given the case's number. A failure's replay is the whole search, since it may need earlier cases.
    """
    trial = _Trial(check)
    for _ in trial.passes():
        random = Random(subject.seed)
        for number in range(_settings(subject, examples).max_examples):
            if trial.failure_of(case := draw(random, number)):
                while (smaller := next(filter(trial.failure_of, simpler(case)), None)) is not None:
                    case = smaller
                trial.run(case)


class _Trial(Generic[Case]):
    """Remembers failures, so that one that is slow (a hang) or does not recur (a race) is still reported as found.

    A wrong value comes before a crash. Otherwise every search would shrink to the empty input that crashes.
    """

    def __init__(self, check: Callable[[Case], object]) -> None:
        self._check = check
        self._failures: dict[str, Exception] = {}
        self._flags: dict[str, str | None] = {}
        self._passed: set[str] = set()
        self._crashes_count = False
        self._stop_shrinking_at = math.inf
        self._slowest_failure = 0.0

    def passes(self) -> Iterator[None]:
        """The caller searches once for a wrong value. If it has met only crashes, it searches again to shrink one."""
        yield
        if self._failures:
            self._crashes_count = True
            self._stop_shrinking_at = time.monotonic() + SHRINK_SECONDS - self._slowest_failure
            yield

    def failure_of(self, case: Case) -> Exception | None:
        description = repr(case)
        is_known = description in self._failures or (self._crashes_count and description in self._passed)
        if not is_known and time.monotonic() <= self._stop_shrinking_at:
            self._try(case, description)
        failure = self._failures.get(description)
        return failure if failure and self._counts(failure) else None

    def run(self, case: Case) -> None:
        if failure := self.failure_of(case):
            # Hypothesis tries the smallest failing case last.
            self._raise(repr(case), failure)

    def raise_first_failure(self) -> None:
        for description, failure in self._failures.items():
            if self._counts(failure):
                self._raise(description, failure)

    def _raise(self, description: str, failure: Exception) -> None:
        evidence.current().smallest_case, evidence.current().flags = description, self._flags[description]
        raise failure

    def _counts(self, failure: Exception) -> bool:
        return self._crashes_count or _is_wrong_value(failure)

    def _try(self, case: Case, description: str) -> None:
        started = time.monotonic()
        watchdog.begin_case(description)
        try:
            self._check(case)
        except CaseLeftOut as reason:
            evidence.current().left_out = str(reason)
            return
        except (UnsatisfiedAssumption, SkipTest):
            raise
        except Exception as failure:  # noqa: BLE001 - raised by `run`, whenever this case comes
            if not self._failures or (self._counts(failure) and not any(map(self._counts, self._failures.values()))):
                self._stop_shrinking_at = started + SHRINK_SECONDS
            self._failures[description], self._flags[description] = failure, evidence.current().flags
            self._slowest_failure = max(self._slowest_failure, time.monotonic() - started)
        else:
            self._passed.add(description)
        evidence.current().cases += 1


def _is_wrong_value(failure: Exception) -> bool:
    """A mismatch that has a cause only retells it. A rank's failure arrives as the text of its traceback."""
    if isinstance(failure, Mismatch):
        return failure.__cause__ is None or isinstance(failure.__cause__, Mismatch)
    return f"\n{Mismatch.__module__}.Mismatch: " in str(failure) and "was the direct cause" not in str(failure)


def _settings(subject: Subject, examples: int) -> hypothesis.settings:
    scale = _EXAMPLES_AT_DEPTH[subject.depth] * (_EXAMPLES_WHEN_EMULATED if subject.emulated else 1)
    return hypothesis.settings(
        max_examples=max(round(examples * scale), min(examples, _FEWEST_EXAMPLES)),
        phases=(Phase.generate, Phase.shrink),
        database=None,
        deadline=None,
        derandomize=False,
        print_blob=True,
        report_multiple_bugs=False,
        # These two measure the machine's load. Checks on the strategy itself stay on.
        suppress_health_check=(HealthCheck.too_slow, HealthCheck.differing_executors),
    )


def _seeded(subject: Subject, test: Callable[..., Any]) -> Callable[..., Any]:
    if token := subject.settings.replay_token:
        version, _, choices = token.partition(":")
        return hypothesis.reproduce_failure(version, choices.encode())(test)
    return hypothesis.seed(subject.seed)(test)


@contextmanager
def _keeping_replay_token() -> Iterator[None]:
    """Turns Hypothesis's advice to edit the test into a token for `--case`."""
    try:
        yield
    except hypothesis.errors.DidNotReproduce:
        # The replayed case passes now. If it was never reached, the token belongs to another contract.
        if not evidence.current().cases:
            raise
    except Exception as failure:
        notes = getattr(failure, "__notes__", [])
        for note in list(notes):
            if found := re.search(r"@reproduce_failure\('([^']+)', b'([^']*)'\)", note):
                evidence.current().replay_token = ":".join(found.groups())
                notes.remove(note)
        raise
