"""`@probe`: a contract that is a few lines on MindSpeed's own API, so that its text is the reproducer."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any
from unittest import SkipTest

import pytest
from torch import Tensor
from torch.utils._pytree import tree_map_only

from conformance.against import trials
from conformance.compare import Mismatch
from conformance.contract import Test, contract
from conformance.probes import results
from conformance.probes.blame import only_their_errors, started
from conformance.probes.program import reproducer
from conformance.ranks import RankFailure, RankHang, Ranks
from conformance.run.settings import DEPTHS
from conformance.run.subject import Subject
from conformance.run.tracebacks import error_line, last_line_in

# From Megatron's config to named results: each as (got, expected), or alone where another run says what to expect.
Body = Callable[[Any], Mapping[str, Any]]
Flags = tuple[str, ...]

_HANGS = "MindSpeed hangs as it starts"
# What each rank saw, by probe and flags.
_seen: dict[tuple[str, frozenset[str]], list[dict[str, Any]]] = {}


def probe(
    feature: str,
    fault: str,
    *under: str,
    ranks: int = 1,
    seams: Sequence[str] | Callable[[Flags], Sequence[str]] = (),
    rests_on: Sequence[Test] = (),
    same_without: str = "",
    ways_round: str = "",
    quick: int = 1,
    chip: str | None = None,
) -> Callable[[Body], Test]:
    """Makes `body` a contract under each set of flags in `under`, or with --quick under the first `quick`.

    Sets one flag apart show which flag avoids a fault. An expected tensor in fp64 is a formula, which allows
    rounding. Anything else must be identical. The body may use torch, the plain functions beside it, and what it
    imports itself, since Megatron is imported after MindSpeed.

    Args:
        fault: the title of the finding, if a result is wrong.
        seams: dotted names in Megatron. Unless MindSpeed replaces them all, the contract is absent.
        rests_on: probes whose failure is the cause of this one's.
        same_without: flags that may change no result. What is expected is what a run without them gives.
        ways_round: after a failure, each of these flags is dropped or added, to see if that avoids it.
    """

    def declare(body: Body) -> Test:
        bases = [vars(test)["body"].__name__ for test in rests_on]

        def test(request: pytest.FixtureRequest, ranks: Ranks, flags: Flags) -> None:
            name = request.node.nodeid.rpartition("contracts/")[2]
            needed = seams(flags) if callable(seams) else seams
            each = _Probe(body, name, fault, needed, bases, split_flags(same_without), ranks)
            try:
                each.check(flags)
            except (Mismatch, RankFailure):
                each.try_ways_round(flags, split_flags(ways_round))
                raise

        vars(test)["body"] = body
        sets = [
            pytest.param(split_flags(flags), id=flags or "no flags", marks=pytest.mark.depth(DEPTHS[index >= quick]))
            for index, flags in enumerate(under)
        ]
        return contract(feature, ranks=ranks, chip=chip, against=True)(pytest.mark.parametrize("flags", sets)(test))

    return declare


def split_flags(text: str) -> Flags:
    """Each with its value."""
    return tuple(re.findall(r"--\S+(?: (?!--)\S+)*", text))


@dataclass(frozen=True)
class _Probe:
    body: Body
    contract: str
    fault: str
    seams: Sequence[str]
    rests_on: Sequence[str]
    same_without: Flags
    ranks: Ranks

    def check(self, flags: Flags) -> None:
        """Records the trial, and raises if it failed."""
        baseline = None
        if extra := [flag for flag in flags if flag in self.same_without]:
            plain = tuple(flag for flag in flags if flag not in extra)
            baseline = self._run(plain)
            trials.record(self._trial(plain))
        for rank, seen in enumerate(self._run(flags)):
            for what, result in seen.items():
                got, expected = (result, baseline[rank][what]) if baseline else result
                try:
                    results.compare(what, got, expected)
                except Mismatch as mismatch:
                    label = f"{what} on rank {rank}" if self.ranks.size > 1 else what
                    detail = f" ({str(mismatch).removeprefix(what).lstrip(': ')})" if isinstance(got, Tensor) else ""
                    ending = results.assertion_between_runs(what, extra) if extra else results.assertion(what, *result)
                    failed = self._trial(
                        flags,
                        title=self.fault,
                        expected=f"{label} = {results.shown(expected, got)}",
                        got=f"{results.shown(got, expected)}{detail}",
                        reproducer=reproducer(self.body, flags, self.ranks.size, ending),
                    )
                    trials.record(failed)
                    raise
        trials.record(self._trial(flags))

    def try_ways_round(self, flags: Flags, changes: Flags) -> None:
        earlier = [trial for trial in trials.recorded() if trial.contract != self.contract]
        if trials.predicting_failure(earlier, [*self.rests_on, self.body.__name__], flags):
            return
        for change in changes:
            changed = tuple(flag for flag in flags if flag != change) if change in flags else (*flags, change)
            with suppress(Mismatch, RankFailure, SkipTest):
                replace(self, contract="").check(changed)

    def _run(self, flags: Flags) -> list[dict[str, Any]]:
        key = (self.body.__name__, frozenset(flags))
        if key not in _seen:
            _skip_if_it_would_hang(flags)
            # The pool starts new ranks when their environment changes. A saving may keep state for one model alone.
            alone = [self.body.__name__] if set(flags) & set(self.same_without) else []
            environment = {**self.ranks.environment, "MINDSPEED_VERIFY_FLAGS": " ".join([*flags, *alone])}
            try:
                ranks = replace(self.ranks, environment=environment)
                _seen[key] = ranks.run(_observe, self.body.__module__, self.body.__name__, flags, self.seams)
            except RankFailure as failure:
                trials.record(self._crashed(flags, str(failure), isinstance(failure, RankHang)))
                raise
        return _seen[key]

    def _crashed(self, flags: Flags, failure: str, hung: bool) -> trials.Trial:
        # A dump of stacks has no comma there, and leaves out the outer frames of a deep import.
        at_start = bool(re.search(r"\d in start\n|importlib\._bootstrap" if hung else ", in start\n", failure))
        of_start = _HANGS if hung else "MindSpeed does not start"
        error = error_line(failure) or failure.partition("\n")[0].strip("- :")
        topic = self.body.__name__.removeprefix("test_").replace("_", " ").capitalize()
        return self._trial(
            flags,
            title=of_start if at_start else f"{topic}: {error.partition(':')[0]}",
            expected="no error",
            got=error,
            place=last_line_in("mindspeed", failure) or last_line_in("megatron", failure),
            reproducer=reproducer(None if at_start else self.body, flags, self.ranks.size),
        )

    def _trial(self, flags: Flags, **failure: Any) -> trials.Trial:
        return trials.Trial(self.contract, self.body.__name__, flags, self.rests_on, **failure)


def _skip_if_it_would_hang(flags: Flags) -> None:
    """Each of a hundred probes would wait out the limit. If nothing has passed, no flag is known to be the cause."""
    earlier = trials.recorded()
    for trial in earlier:
        if trial.title == _HANGS and (set(trial.flags) <= set(flags) or all(each.failed for each in earlier)):
            raise SkipTest(f"{_HANGS}, under {' '.join(trial.flags) or 'no flags'}")


def _observe(subject: Subject, module: str, name: str, flags: Flags, seams: Sequence[str]) -> Any:
    config, body = started(flags, seams), getattr(import_module(module), name).body
    with only_their_errors():
        return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), dict(body(config)))
