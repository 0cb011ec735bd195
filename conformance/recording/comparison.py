"""Compares two recordings step by step, up to their first difference."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from statistics import median

from conformance.locate import INPUT_GRADIENT, OUTPUT, OUTPUT_GRADIENT, Difference, Phase, Point, Suspect
from conformance.recording import allowances as rules
from conformance.recording import backward, findings, forward, gradients, updates
from conformance.recording.findings import Finding
from conformance.recording.frames import EVALUATION, UNSEEN, Frame
from conformance.recording.pairing import Pairing
from conformance.recording.reader import Recording, RecordingError, joined
from conformance.recording.step import Memory, Step
from conformance.recording.structure import Structure


@dataclass
class Outcome:
    # Those that both runs have, and the last that each has.
    steps: list[int] = field(default_factory=list)
    last_steps: list[int] = field(default_factory=lambda: [0, 0])
    layouts: list[str] = field(default_factory=lambda: ["", ""])
    mismatch: Difference | None = None
    cause: str | None = None
    identical: bool = True
    by_rank: bool = True
    # The first step that was not judged, and why.
    undecided_from: int | None = None
    undecided_because: str | None = None
    worst_share: float = 0.0
    # Those whose outputs were judged.
    modules: set[str] = field(default_factory=set)
    left_out: set[Point] = field(default_factory=set)
    # By step, the median over the modules of the least error of scale in an output that would have been named.
    resolution: dict[int, float] = field(default_factory=dict)
    # By "output" or "gradient", module and step.
    errors: dict[str, dict[str, dict[int, float]]] = field(default_factory=lambda: {"output": {}, "gradient": {}})


class Comparison:
    def __init__(self, first: Recording, second: Recording) -> None:
        self._runs = first, second
        self._structure = Structure(first.headers, second.headers)
        self._weights, self._memory = updates.Weights(), Memory()
        self._has_run = [False, False]
        # Where the NaNs that both runs have now began.
        self._origin = ""
        self.outcome = Outcome()

    def run(self) -> Outcome:
        outcome = self.outcome
        for first, second in joined([self._frames(0), self._frames(1)], lambda frames: frames[0].key):
            number, kind = first[0].step, first[0].kind
            step = Step(Pairing(first, second), self._structure, self._memory)
            if outcome.mismatch is None:
                self._judge(step, number, kind)
            if kind != EVALUATION:
                # Training counts from 1 again after inference.
                if outcome.steps and number <= outcome.steps[-1]:
                    outcome.steps, outcome.errors = [], Outcome().errors
                outcome.steps.append(number)
                self._keep_errors(step, number)
        if not outcome.steps:
            empty = [str(run.folder) for run, last in zip(self._runs, outcome.last_steps, strict=True) if not last]
            raise RecordingError(f"{empty[0]} holds no step" if empty else "one run trains, and the other only infers")
        if not outcome.mismatch and not outcome.modules:
            unseen = [run.folder for run, has_run in zip(self._runs, self._has_run, strict=True) if not has_run]
            if unseen:
                raise RecordingError(f"{unseen[0]} holds no module's output: {UNSEEN}")
            raise RecordingError(outcome.undecided_because or "no module's output has the same name and shape in both")
        return outcome

    def _frames(self, run: int) -> Iterator[list[Frame]]:
        for frames in self._runs[run].frames():
            if frames[0].kind != EVALUATION:
                self.outcome.last_steps[run], self.outcome.layouts[run] = frames[0].step, frames[0].layout
            self._has_run[run] = self._has_run[run] or any(frame.microbatches for frame in frames)
            yield frames

    def _judge(self, step: Step, number: int, kind: str) -> None:
        outcome = self.outcome
        outcome.identical &= not any(each.error for point in step.pairing.pairs for each in step.readings(point))
        if outcome.undecided_from is None and (reason := self._why_undecided(step, number)):
            outcome.undecided_from, outcome.undecided_because = number, reason
        if outcome.undecided_from is None:
            finding = self._first_finding(step)
            self._take_stock(step, number)
        else:
            finding = next(
                (each for each in chain(forward.data(step), forward.nonfinite(step)) if each.share > 1), None
            )
        if finding is not None:
            _require_one_model(step)
            message = "In evaluation before that step: " * (kind == EVALUATION) + finding.message
            suspect = Suspect(finding.point, finding.rank, finding.share)
            outcome.mismatch, outcome.cause = step.order.difference(suspect, message, number), finding.cause

    def _why_undecided(self, step: Step, number: int) -> str | None:
        outputs = [point for point in step.pairing.pairs if point.kind == OUTPUT]
        lost = [point for point in outputs if not step.readings(point)]
        if not lost:
            self._origin = ""
        elif not self._origin:
            self._origin = f"{min(lost, key=step.order.key).module or 'the model'} on, in step {number}"
        if 2 * len(lost) > len(outputs):
            return f"both runs are full of NaN or Inf, from {self._origin}"
        errors = [sources.error for point, sources in self._memory.differences.items() if point.kind == OUTPUT]
        if errors and median(errors) > rules.DRIFTED:
            return f"the runs have drifted more than {findings.percent(rules.DRIFTED)} apart"
        return None

    def _take_stock(self, step: Step, number: int) -> None:
        outcome, pairing = self.outcome, step.pairing
        self._memory.differences = step.as_earlier()
        outcome.by_rank &= pairing.by_rank
        outcome.modules |= {point.module for point in pairing.pairs if point.kind == OUTPUT and step.readings(point)}
        held = {point for run in pairing.runs for point, parts in run.items() if parts[0].entry.elements}
        outcome.left_out |= held - pairing.pairs.keys()
        outcome.resolution[number] = median(step.resolutions or [rules.SCALE_ROUNDINGS * step.roundoff])

    def _first_finding(self, step: Step) -> Finding | None:
        if finding := self._first(chain(forward.data(step), self._weights.findings(step, Phase.WEIGHTS))):
            return finding
        step.note_weights(Phase.WEIGHTS)
        if finding := self._first(forward.Forward(step).findings()):
            return finding
        finding = self._first(backward.findings_of(step))
        finding = finding and (gradients.cut_before(step, finding) or finding)
        lost = gradients.lost(step)
        if finding or lost:
            return min(filter(None, (lost, finding)), key=lambda each: step.position(each.point))
        self._weights.note_gradients(step)
        # Without the modules' tensors, nothing says how far their gradients may differ.
        of_gradients = gradients.findings_of(step) if all(step.ran) else ()
        if finding := self._first(chain(of_gradients, self._weights.findings(step, Phase.UPDATE))):
            return finding
        step.note_weights(Phase.UPDATE)
        return None

    def _first(self, judged: Iterator[Finding]) -> Finding | None:
        for finding in judged:
            if finding.share > 1:
                return finding
            self.outcome.worst_share = max(self.outcome.worst_share, finding.share)
        return None

    def _keep_errors(self, step: Step, number: int) -> None:
        for point in step.points(Phase.FORWARD, Phase.BACKWARD):
            if point.kind in (OUTPUT, OUTPUT_GRADIENT, INPUT_GRADIENT) and not step.is_left_out(point.module):
                errors = self.outcome.errors["output" if point.kind == OUTPUT else "gradient"]
                for reading in step.readings(point):
                    steps = errors.setdefault(point.module, {})
                    steps[number] = max(steps.get(number, 0), reading.error if all(reading.finite) else 2.0)


def _require_one_model(step: Step) -> None:
    """Runs that part say nothing about a module unless they could have begun from the same weights."""
    points = step.pairing.pairs, *step.pairing.runs
    common, *counts = (sum(point.phase == Phase.WEIGHTS for point in each) for each in points)
    if 3 * common < min(counts):
        raise RecordingError(f"these are different models: {common} of {min(counts)} weights match in name and shape")
