"""Launches one small job with given flags, judges it, and finds out by more launches which flag a symptom needs."""

import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.job.against import words
from conformance.job.against.judge import Judge, Outcome, Saved
from conformance.job.against.launches import EVALUATION, RELOAD, SAVE, SKIP, START, Launch, Task
from conformance.job.against.processes import Program
from conformance.job.against.records import Model
from conformance.job.against.symptom import Symptom
from conformance.job.against.words import Line
from conformance.job.runner import call_by_name
from conformance.job.spec import Spec
from conformance.ranks import Ranks
from conformance.ranks.hosts import ThisHost

_STOCK = "conformance.job.against.ranks.stock"
# Causes that one launch or event can have on its own. The others would show again in each.
_OF_ONE_PHASE = ("weights", "state")
_FILLERS = ("use", "fused", "fusion", "ascend", "parallel", "transformer")
Key = tuple[str, str]


@dataclass(frozen=True)
class Case:
    """A symptom, with what it takes to see it again."""

    symptom: Symptom
    job: Spec
    line: Line
    launch: Launch

    @property
    def phase(self) -> str:
        is_own = self.symptom.event in (SAVE, EVALUATION, RELOAD, SKIP)
        return self.symptom.event if is_own else self.launch.name

    @property
    def key(self) -> Key:
        """Two resumes that go wrong alike have one cause, whoever wrote the checkpoint."""
        cause = self.symptom.cause
        return cause, self.phase.split()[0] if cause.startswith(_OF_ONE_PHASE) else ""


class Trials:
    def __init__(
        self, job: Spec, passed: Collection[str], program: Program, host: ThisHost, stock: Ranks, scratch: Path
    ) -> None:
        """Raises RankFailure or SkipTest if stock cannot build the job."""
        self._passed, self._program, self._host, self._stock, self._scratch = passed, program, host, stock, scratch
        self._outcomes: dict[tuple[tuple[str, ...], Launch, bool], Outcome] = {}
        self._saved: dict[tuple[tuple[str, ...], int], Saved] = {}
        setups, sharded = zip(*stock.run(call_by_name, f"{_STOCK}.prepare", job), strict=True)
        self._model = Model(job, setups)
        self._fresh = self._model.whole([setup.tensors["fresh"] for setup in setups])
        self.job = job if sharded[0] else replace(job, checkpoint_format="torch")

    def run(self, line: Line, launch: Launch, *, replays: bool = True) -> Outcome | None:
        """None if the checkpoint that it loads cannot be written."""
        flags, source = words.words_of(line), None
        if (flags, launch, replays) in self._outcomes:
            return self._outcomes[flags, launch, replays]
        if launch.source and not (source := self._checkpoint(line, launch.source)):
            return None
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        task = Task(launch, self.job, self._stock.subject.seed, flags, folder, source.checkpoint if source else None)
        if not self._host.holds(self.job.world_size):
            self._host.reserve(self.job.world_size)
        crash = self._program.run(task, [self._host.card(rank) for rank in range(self.job.world_size)])
        replay = (lambda *arguments: self._stock.run(call_by_name, f"{_STOCK}.replay", *arguments)) if replays else None
        outcome = Judge(task, self._model, self._fresh, replay).judge(source, crash)
        if outcome.saved:
            self._saved[flags, launch.step_of(SAVE)] = outcome.saved
        self._outcomes[flags, launch, replays] = outcome
        return outcome

    def avoiding(self, case: Case, known: Mapping[Key, str | None], deadline: float) -> str | None:
        """A flag without which the same launch was seen to get past the symptom.

        `known` has the symptoms so far, with the flags that avoid them. After `deadline`, only a likely flag is tried.
        """
        flags = words.features(case.line, self._passed)
        ranked = sorted(
            flags,
            key=lambda flag: (_likelihood(flag, case), flag in known.values(), not flag.startswith("--use-")),
            reverse=True,
        )
        symptom = case.symptom
        # A symptom in or after an interruption shows by the next step.
        last_step = min(max(symptom.step + (symptom.event in (EVALUATION, SAVE)), 1), case.launch.last_step)
        events = tuple((event, step) for event, step in case.launch.events if step < last_step or event == SKIP)
        launch = replace(case.launch, last_step=max(last_step, case.launch.first_step), events=events)

        def met(flags: Collection[str]) -> Iterator[Case]:
            line = words.without(case.line, flags)
            outcome = self.run(line, launch, replays=symptom.is_of_pass)
            for other in outcome.symptoms if outcome else [symptom]:
                found = replace(case, symptom=other)
                # Without a flag, a wrong module's error may show one module later.
                has_moved = other.is_of_pass and found.key not in known
                is_cut_short = outcome and other is outcome.stop and not _is_next(found, case, flags, ranked[0])
                if found.key == case.key or has_moved or is_cut_short:
                    yield found

        mindspeeds = [flag for flag in ranked if flag not in words.SCHEDULES]
        for tried, flag in enumerate(ranked):
            if (tried or symptom.is_of_pass) and time.monotonic() > deadline:
                break
            # Spares the rest if the symptom needs none of MindSpeed's.
            is_due = tried == (1 if symptom.event == START else 2) and tried < len(ranked) - 1
            if is_due and any(found.key == case.key for found in met(mindspeeds)):
                break
            if not any(met([flag])):
                return flag
        return None

    def _checkpoint(self, line: Line, launch: Launch) -> Saved | None:
        line = words.without(line, words.storing_state(line, self._passed)) if launch.is_plain else line
        if (key := (words.words_of(line), launch.step_of(SAVE))) not in self._saved:
            self.run(line, launch, replays=False)
        return self._saved.get(key)


def _likelihood(flag: str, case: Case) -> tuple[bool, bool, list[bool]]:
    """By what the symptom says, and by the code that it came from, innermost first. It only orders the launches."""
    symptom = case.symptom
    frames = symptom.crash.trace.lower().splitlines()[::-1] if symptom.crash else []
    parts = [part for part in flag[2:].split("-") if len(part) > 2 and part not in _FILLERS]
    is_of_weights = not symptom.is_of_pass and (not symptom.crash or case.launch.source is not None)
    is_of_kind = words.is_of_optimizer(flag) == is_of_weights and flag not in words.SCHEDULES
    texts = [] if is_of_weights else [f"{symptom.title} {symptom.module} {symptom.got}".lower(), *frames]
    # A race names the files of both accesses, and a large feature has a folder of its own.
    is_named = _is_named(flag, symptom) or f"/{flag[2:].removeprefix('moe-').replace('-', '_')}/" in symptom.got
    return is_named, is_of_kind, [any(part in text for part in parts) for text in texts]


def _is_named(flag: str, symptom: Symptom) -> bool:
    """In the error, or in the line that raised it."""
    line = symptom.crash.trace.rpartition("\n")[2].partition(" ")[2] if symptom.crash else ""
    return bool(symptom.crash) and flag[2:] in f"{symptom.got} {line}".replace("_", "-")


def _is_next(stop: Case, case: Case, dropped: Collection[str], likeliest: str) -> bool:
    """Whether a launch without some flags stopped at an obstacle behind the first, and not for want of them."""
    new, old = stop.symptom, case.symptom
    if not (new.crash and old.crash):
        return False
    if new.event == START and new.crash.is_deliberate:
        said = [each.got.replace("_", "-") for each in (old, new)]
        return all(flag[2:] in said[0] and flag[2:] not in said[1] for flag in dropped)
    # Within one step there is no telling which came first, so the flag must be the likeliest.
    return new.step > old.step or (new.step == old.step and list(dropped) == [likeliest] and new.event == old.event)
