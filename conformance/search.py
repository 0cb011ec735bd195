"""Drives Hypothesis: seeded, scaled to the run's depth, and with a limit on the time spent shrinking."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any, Generic, TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.errors import UnsatisfiedAssumption
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test
from hypothesis.strategies import SearchStrategy

from conformance.run import evidence, watchdog
from conformance.run.subject import Subject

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
    listed = () if subject.settings.replay_token else always
    try:
        for case in listed:
            attempt(case)
    except Exception:
        if not trial.has_failed:
            raise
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
    trial, random = _Trial(check), Random(subject.seed)

    def failure_of(case: Case) -> Exception | None:
        try:
            trial.run(case)
        except Exception as failure:  # noqa: BLE001 - raised below, unless a simpler case fails
            return failure
        return None

    for number in range(_settings(subject, examples).max_examples):
        if failure := failure_of(case := draw(random, number)):
            while found := next(((each, error) for each in simpler(case) if (error := failure_of(each))), None):
                case, failure = found
            raise failure


class _Trial(Generic[Case]):
    """Remembers failures, so that one that is slow (a hang) or does not recur (a race) is still reported as found."""

    def __init__(self, check: Callable[[Case], object]) -> None:
        self._check = check
        self._failures: dict[str, Exception] = {}
        self._stop_shrinking_at = math.inf

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def run(self, case: Case) -> None:
        description = repr(case)
        if description not in self._failures:
            started = time.monotonic()
            if started > self._stop_shrinking_at:
                return
            watchdog.begin_case(description)
            try:
                self._check(case)
            except UnsatisfiedAssumption:
                raise
            except Exception as failure:  # noqa: BLE001 - raised below, now and whenever this case comes again
                self._failures[description] = failure
                self._stop_shrinking_at = min(self._stop_shrinking_at, started + SHRINK_SECONDS)
            evidence.current().cases += 1
        if description in self._failures:
            # Hypothesis tries the smallest failing case last.
            evidence.current().smallest_case = description
            raise self._failures[description]

    def raise_first_failure(self) -> None:
        for description, failure in self._failures.items():
            evidence.current().smallest_case = description
            raise failure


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
