"""The score of a sample, and what was left alive."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist

from tools.mutation.statements import Statement
from tools.mutation.trial import KILLED, UNREACHED, Result

_CONFIDENCE = 0.95


def wilson_interval(killed: int, tried: int) -> tuple[float, float]:
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    spread = z * math.sqrt(killed * (tried - killed) / tried + z * z / 4)
    return (killed + z * z / 2 - spread) / (tried + z * z), (killed + z * z / 2 + spread) / (tried + z * z)


def score_lines(attempts: Sequence[Result], population: int) -> Iterator[str]:
    """Only first attempts estimate the population's score: later ones may meet tests that were written for them."""
    first = list({result.mutant: result for result in reversed(attempts)}.values())
    last = list({result.mutant: result for result in attempts}.values())
    for result in sorted(last, key=lambda result: (result.file, result.line)):
        if result.verdict != KILLED:
            yield from survivor_lines(result)
    yield from _table(first, lambda result: result.operator)
    yield from _table(first, lambda result: result.file.rpartition("/")[0] or ".")
    low, high = wilson_interval(_killed(first), len(first))
    yield f"\nA sample of {len(first)} from {population:,} mutants"
    yield f"killed {_share(first)}; {_CONFIDENCE:.0%} confidence interval {low:.1%} to {high:.1%}"
    if len(attempts) > len(first):
        yield f"killed {_share(last)} after the survivors were tried again"


def survivor_lines(result: Result) -> Iterator[str]:
    tests = "no test reaches it" if result.verdict == UNREACHED else f"{len(result.passed)} tests pass"
    untried = f", no time for {result.untried} more" if result.untried else ""
    yield f"{result.mutant}, line {result.line}: {tests}{untried}"
    yield from (f"    {line}" for line in result.change.splitlines())


def unreached_lines(unreached: Sequence[Statement]) -> Iterator[str]:
    return (f"{statement.file}:{statement.line}: {statement.text[:100]}" for statement in unreached)


def _table(results: Sequence[Result], group: Callable[[Result], str]) -> Iterator[str]:
    yield ""
    for name in sorted(set(map(group, results))):
        yield f"{name:<36}{_share([result for result in results if group(result) == name])}"


def _share(results: Sequence[Result]) -> str:
    return f"{_killed(results)} of {len(results)} ({_killed(results) / len(results):.1%})"


def _killed(results: Sequence[Result]) -> int:
    return sum(result.verdict == KILLED for result in results)
