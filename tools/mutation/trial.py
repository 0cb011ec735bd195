"""Tries one mutant, and decides what counts as a kill."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tools.mutation.mutants import Mutant, difference, mutated
from tools.mutation.ordering import in_order
from tools.mutation.reach import Reach, Test
from tools.mutation.servers import Outcome, Server, run_on_server
from tools.mutation.snapshot import Snapshot

KILLED, SURVIVED, UNREACHED = "killed", "survived", "unreached"

# Most mutants die at once, and collecting a test's file takes longer than that.
_FIRST_BATCH, _GROWTH = 2, 4
_LONGER_FOR_KERNELS = 2
_HANG_FACTOR, _HANG_SECONDS, _COMPILING_SECONDS = 10, 15, 90


@dataclass
class Result:
    mutant: str
    line: int
    operator: str
    change: str
    verdict: str = SURVIVED
    # The platform and the name of a test.
    killer: Sequence[str] | None = None
    failure: str | None = None
    passed: list[Sequence[str]] = field(default_factory=list)
    untried: int = 0
    seconds: float = 0.0

    @property
    def file(self) -> str:
        return self.mutant.partition("#")[0]


class Trials:
    def __init__(self, snapshot: Snapshot, reach: Reach, servers: Mapping[str, Server]) -> None:
        self._snapshot, self._reach, self._servers = snapshot, reach, servers
        self._passes: dict[Test, bool] = {}
        self._kills: dict[str, Counter[Test]] = {}

    def learn(self, result: Result) -> None:
        if result.killer:
            self._passes[Test(*result.killer)] = True
            self._kills.setdefault(result.file, Counter())[Test(*result.killer)] += 1

    def attempt(self, mutant: Mutant, budget: float, passed: Sequence[Sequence[str]] = (), only: str = "") -> Result:
        """Runs the tests that reach the mutant for `budget` CPU seconds, but for those that it has `passed`."""
        statement = self._reach.at(mutant.file, mutant.line)
        source = self._snapshot.source(mutant.file)
        edited = mutated(source, mutant.number)
        result = Result(mutant.name, mutant.line, mutant.operator, difference(source, edited), passed=list(passed))
        reaching = {test for test in self._reach.tests_of(statement) if test.platform in self._servers}
        if not reaching:
            result.verdict = UNREACHED
            return result
        # A constant may be compiled into a kernel.
        planted = partial(self._snapshot.mutating, mutant.file, edited, recompile=self._reach.runs_ahead(statement))
        allowance = _COMPILING_SECONDS if self._reach.runs_ahead(statement) else _HANG_SECONDS
        budget *= _LONGER_FOR_KERNELS if statement in self._reach.compile_time else 1
        wanted = {test for test in reaching - {Test(*each) for each in passed} if only in test.name}
        queue = in_order(wanted, self._reach, mutant.file, result.change, self._kills.get(mutant.file, {}))
        while queue and result.seconds < budget and not result.killer:
            with planted():
                suspect = self._hunt(queue, result, budget, allowance)
            if suspect and self._passes_unmutated(suspect, result):
                result.verdict, result.killer = KILLED, (suspect.platform, suspect.name)
        result.untried = len(reaching - {Test(*each) for each in result.passed})
        self.learn(result)
        return result

    def _hunt(self, queue: list[Test], result: Result, budget: float, allowance: float) -> Test | None:
        """Takes tests from the queue until one fails on its own."""
        size = _FIRST_BATCH
        while queue and result.seconds < budget:
            batch = [test for test in queue[:size] if test.platform == queue[0].platform]
            outcome = self._run(batch, result, budget - result.seconds, allowance)
            ran = [test for test in batch if test.name in (*outcome.passed, outcome.failed)]
            queue[:] = [test for test in queue if test not in ran]
            result.passed += [(test.platform, test.name) for test in ran if test.name != outcome.failed]
            size *= _GROWTH
            if outcome.failed is None:
                continue
            suspect = Test(batch[0].platform, outcome.failed)
            # What an earlier test left behind must not pass for a kill.
            if len(ran) == 1 or self._run([suspect], result, budget, allowance).failed:
                result.failure = outcome.failure
                return suspect
        return None

    def _passes_unmutated(self, test: Test, result: Result) -> bool:
        if test not in self._passes:
            spent = result.seconds
            self._passes[test] = not self._run([test], result, 0, _HANG_SECONDS).failed
            result.seconds = spent
        return self._passes[test]

    def _run(self, tests: Sequence[Test], result: Result, budget: float, allowance: float) -> Outcome:
        limits = {test.name: allowance + _HANG_FACTOR * self._reach.seconds[test] for test in tests}
        outcome = self._servers[tests[0].platform].call(run_on_server, tests[0].platform, limits, budget)
        result.seconds += outcome.seconds
        return outcome
