"""Takes each small job through every launch, goes on past what stops one, and fills in the report."""

import math
import re
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from unittest import SkipTest

from conformance.job.against import words
from conformance.job.against.findings import difference_of, finding_of
from conformance.job.against.judge import Outcome
from conformance.job.against.launches import BRIEF, EVALUATION, FIRST, LOADING, RELOAD, SAVE, SKIPPING, START, Launch
from conformance.job.against.reading import FEW_RANKS, Reading
from conformance.job.against.trials import Case, Key, Trials
from conformance.job.against.words import Line
from conformance.job.errors import JobError
from conformance.job.layouts import axes_of, name_of
from conformance.job.report import JobReport
from conformance.job.runner import cause_of
from conformance.job.spec import Spec
from conformance.ranks import RankFailure
from conformance.report.model import CONFORMS, FAILS, NOT_RUN

# Shares of the time limit. After one, a finding gets at most one more launch; after the other, no layout begins.
_SEARCH_SHARE, _LAYOUT_SHARE = 0.7, 0.6


class Runner:
    def __init__(
        self, reading: Reading, report: JobReport, trials_of: Callable[[Spec], Trials], say: Callable[[str], object]
    ) -> None:
        self._reading, self._report, self._trials_of, self._say = reading, report, trials_of, say
        self._cases: defaultdict[Key, list[Case]] = defaultdict(list)
        self._avoided_by: dict[Key, str | None] = {}
        # Those whose search for a flag ran out of time.
        self._unsearched: set[Key] = set()
        # By flag, why each layout that lost it did.
        self._dropped: defaultdict[str, list[str]] = defaultdict(list)
        self._outcomes: list[Outcome] = []
        self._trained: set[str] = set()
        # The flags that trained in a layout with all of the job's axes.
        self._whole_line: Line = {}

    def run(self, command: Sequence[str], seconds: float) -> None:
        """The first layout that trains goes through all phases, however long that takes."""
        report, start = self._report, time.monotonic()
        for index, small in enumerate(self._reading.small_jobs):
            self._result = report.layouts[index]
            if self._trained and time.monotonic() > start + _LAYOUT_SHARE * seconds:
                self._result.message = f"not reached within --time-limit {seconds:g}"
                continue
            self._deadline = start + _SEARCH_SHARE * seconds * (index + 1) / len(report.layouts)
            try:
                self._trials = self._trials_of(small)
                self._check()
            except (RankFailure, SkipTest) as failure:
                self._result.message = f"stock Megatron cannot train the small job: {cause_of(failure)}"
        self._excuse_layouts()
        for small, result in zip(self._reading.small_jobs, report.layouts, strict=True):
            own = [case for cases in self._cases.values() for case in cases if name_of(case.job) == name_of(small)]
            result.mismatch = difference_of(own[0]) if own else None
            result.message = result.message or (None if own or result.name in self._trained else "it did not train")
            result.verdict = FAILS if own else NOT_RUN if result.message else CONFORMS
            if result.verdict == NOT_RUN and self._trained:
                report.partial.append(f"{result.name} ({result.message})")
        for flag, reasons in self._dropped.items():
            is_lost = len(reasons) == len(report.layouts)
            (report.partial if is_lost else report.notes).append(
                f"{flag} ({reasons[0]})" + " in one layout" * (not is_lost)
            )
        for key, cases in self._cases.items():
            finding = finding_of(cases, self._avoided_by.get(key), self._reading, command)
            unsearched = f"not searched to the end within --time-limit {seconds:g}"
            report.findings.append(replace(finding, avoided_by=unsearched) if key in self._unsearched else finding)
        report.partial, report.notes = list(dict.fromkeys(report.partial)), list(dict.fromkeys(report.notes))
        if last_bits := sum(outcome.last_bits for outcome in self._outcomes):
            total = sum(outcome.updated_weights for outcome in self._outcomes)
            report.rounding.append(f"{last_bits:,} of {total:,} updated weights differ from stock's in the last bits")
        if worst := max((each.worst_share for each in self._outcomes if each.worst_share <= 1), default=0):
            report.rounding.append(f"outputs and gradients differ from stock's by up to {worst:.2f} of their bounds")

    def _excuse_layouts(self) -> None:
        """The real job has all axes. What goes wrong only in layouts that lack one may be on a path it never takes."""
        for key, cases in list(self._cases.items()):
            case, crash, flag = cases[0], cases[0].symptom.crash, self._avoided_by.get(key)
            if case.phase != FIRST.name or any(self._is_whole(each.job) for each in cases):
                continue
            where = f"{flag or 'training'} at {name_of(case.job)} ({textwrap.shorten(case.symptom.got, 200)})"
            needed = {flag} if flag else set(words.features(case.line, self._reading.passed))
            is_everywhere = len({name_of(each.job) for each in cases}) == len(self._report.layouts)
            if self._whole_line and needed <= self._whole_line.keys() and case.symptom.step <= BRIEF.last_step:
                self._report.notes.append(f"{where} goes wrong, but not with all of your job's axes")
                self._dropped.pop(flag or "", None)
            elif crash and crash.event == START and (not is_everywhere or "validate_args" in crash.trace):
                self._report.partial.append(where)
            else:
                continue
            del self._cases[key]

    def _is_whole(self, small: Spec) -> bool:
        return axes_of(small).keys() >= axes_of(self._reading.job).keys()

    def _check(self) -> None:
        job, result = self._trials.job, self._result
        result.checkpoint_format = job.checkpoint_format
        if job.checkpoint_format != self._reading.job.checkpoint_format:
            self._report.notes.append("this Megatron and torch cannot save --ckpt-format torch_dist, so it uses torch")
        if line := self._train(words.small_line(self._reading.job, job, self._reading.passed)):
            self._whole_line = line if self._is_whole(job) else self._whole_line
            launches = LOADING[:1] if self._trained else self._later_launches(line)
            self._trained.add(result.name)
            for launch in launches:
                if not (outcome := self._launch(line, launch)):
                    self._report.partial.append(f"a {launch.name}, since the checkpoint could not be written")
                elif launch is LOADING[0] and not outcome.stop:
                    result.resumed_after_step = launch.first_step - 1
        # Those that need no replay are quicker to try again.
        for key, cases in sorted(self._cases.items(), key=lambda item: item[1][0].symptom.is_of_pass):
            if key not in self._avoided_by:
                self._search(cases[0])

    def _later_launches(self, line: Line) -> list[Launch]:
        has_plain = bool(words.storing_state(line, self._reading.passed))
        loading = [launch for launch in LOADING if has_plain or not (launch.source and launch.source.is_plain)]
        # Megatron never skips a step in fp32.
        return loading if self._trials.job.dtype == "float32" else [SKIPPING, *loading]

    def _train(self, line: Line) -> Line | None:
        """Launches again without the interruption or the flag that stopped it. Returns the flags that train."""
        launch = BRIEF if self._trained and self._trials.job.world_size > FEW_RANKS else FIRST
        while (outcome := self._launch(line, launch)) and (stop := outcome.stop) and stop.event != RELOAD:
            case, crash = Case(stop, self._trials.job, line, launch), stop.crash
            if stop.event in (SAVE, EVALUATION):
                launch = replace(launch, events=tuple(each for each in launch.events if each[0] != stop.event))
            elif crash and (unknown := re.search(r"unrecognized arguments: (.*)", crash.error)):
                line = self._without_unknown(line, re.findall(r"(?<!\S)--\S+", unknown[1]))
            elif (flag := self._avoided_by.get(case.key) or self._search(case)) and flag in line:
                if crash and crash.our_lack:
                    # It may be idle in the layouts where it did not stop.
                    self._report.partial.append(f"{flag} ({crash.our_lack})")
                else:
                    self._dropped[flag].append(_excuse(case) or "nothing trains with it, so the check went on without")
                line = words.without(line, [flag])
            else:
                self._result.message = _excuse(case)
                self._report.partial += [] if _excuse(case) else ["all that follows the first failure of training"]
                return None
        assert outcome
        curves = [
            [loss if math.isfinite(loss) else None for loss in side] for side in zip(*outcome.losses, strict=True)
        ]
        self._result.losses = dict(zip(("job", "stock"), curves, strict=False))
        return line

    def _without_unknown(self, line: Line, flags: Sequence[str]) -> Line:
        refusal = f"this MindSpeed and Megatron do not know {' '.join(flags)}"
        if not flags or not set(flags) <= set(words.features(line, self._reading.passed)):
            raise JobError(f"{refusal}. For a script of MindSpeed-LLM, repeat --against with its checkout")
        self._report.refusals += [] if refusal in self._report.refusals else [refusal]
        self._report.partial += flags
        return words.without(line, flags)

    def _launch(self, line: Line, launch: Launch) -> Outcome | None:
        self._say(f"{self._result.name}: {launch.name} ...")
        # The others are about weights, and their passes would be those of training again.
        replays = launch not in (SKIPPING, *LOADING[1:])
        if not (outcome := self._trials.run(line, launch, replays=replays)):
            return None
        self._outcomes.append(outcome)
        self._report.partial += ["the evaluation (its outputs could not be matched with stock's)"] * outcome.is_blind
        self._result.worst_share_of_bound = max(self._result.worst_share_of_bound or 0, outcome.worst_share) or None
        for symptom in outcome.symptoms:
            case = Case(symptom, self._trials.job, line, launch)
            if excuse := _excuse(case):
                if case.phase != FIRST.name:
                    self._report.partial.append(f"the {case.phase} ({excuse})")
            # A pass that is wrong all over is explained by a module that is known to be wrong.
            elif symptom.cause != "pass" or not any(cause.startswith("pass of") for cause, _ in self._cases):
                self._cases[case.key].append(case)
        return outcome

    def _search(self, case: Case) -> str | None:
        self._say(f"{self._result.name}: looking for the flag behind a failure in the {case.phase} ...")
        known = {**dict.fromkeys(self._cases), **self._avoided_by}
        self._avoided_by[case.key] = self._trials.avoiding(case, known, self._deadline)
        if not self._avoided_by[case.key] and time.monotonic() > self._deadline:
            self._unsearched.add(case.key)
        return self._avoided_by[case.key]


def _excuse(case: Case) -> str | None:
    """Why a crash is no fault of MindSpeed's. A refusal at the start may be one of the small sizes."""
    crash = case.symptom.crash
    if crash and not crash.our_lack and crash.is_deliberate and case.symptom.event == START:
        # It may say that it cannot read stock's checkpoint. Megatron's own checks only stumble over that.
        source = case.launch.source
        if not source or (source.is_plain and str(crash.line).startswith("mindspeed")):
            return f"MindSpeed refuses it in the small job: {crash.error}"
    return crash.our_lack if crash else None
