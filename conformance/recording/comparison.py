"""Compares two recordings step by step, up to their first difference."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from statistics import median

from conformance.locate import INPUT_GRADIENT, OUTPUT, OUTPUT_GRADIENT, Difference, Phase, Point, Suspect
from conformance.recording import allowances as rules
from conformance.recording import backward, findings, forward, gradients, updates
from conformance.recording.allowances import Sources
from conformance.recording.drift import Drift
from conformance.recording.findings import Finding
from conformance.recording.frames import EVALUATION, Frame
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
    # Tensors, over the steps that were judged.
    compared: int = 0
    left_out: int = 0
    # By step, the median over the modules of the least error of scale in an output that would have been named.
    resolution: dict[int, float] = field(default_factory=dict)
    # By "output" or "gradient", module and step.
    errors: dict[str, dict[str, dict[int, float]]] = field(default_factory=lambda: {"output": {}, "gradient": {}})


class Comparison:
    def __init__(self, first: Recording, second: Recording) -> None:
        self._runs = first, second
        self._structure = Structure(first.headers, second.headers)
        self._weights, self._memory = updates.Weights(), Memory()
        self.outcome = Outcome()

    def run(self) -> Outcome:
        outcome = self.outcome
        for first, second in joined([self._frames(0), self._frames(1)], lambda frames: frames[0].key):
            number, is_evaluation = first[0].step, first[0].kind == EVALUATION
            step = Step(Pairing(first, second), self._structure, self._memory)
            if not outcome.steps and not is_evaluation:
                _require_one_model(step)
            if outcome.mismatch is None:
                self._judge(step, number, " in evaluation" * is_evaluation)
            if not is_evaluation and outcome.steps[-1:] != [number]:
                # Training counts from 1 again after inference.
                outcome.steps = [*outcome.steps, number] if number > max(outcome.steps[-1:], default=0) else [number]
            if not is_evaluation:
                self._keep_errors(step, number)
        if not outcome.steps:
            empty = [str(run.folder) for run, last in zip(self._runs, outcome.last_steps, strict=True) if not last]
            raise RecordingError(f"{empty[0]} holds no step" if empty else "one run trains, and the other only infers")
        return outcome

    def _frames(self, run: int) -> Iterator[list[Frame]]:
        for frames in self._runs[run].frames():
            if frames[0].kind != EVALUATION:
                self.outcome.last_steps[run], self.outcome.layouts[run] = frames[0].step, frames[0].layout
            yield frames

    def _judge(self, step: Step, number: int, when: str) -> None:
        outcome = self.outcome
        readings = [each for point in step.pairing.pairs for each in step.readings(point)]
        outcome.identical &= not any(each.error for each in readings)
        if outcome.undecided_from is None and (reason := _why_undecided(step, self._memory.differences)):
            outcome.undecided_from, outcome.undecided_because = number, reason
        if outcome.undecided_from is None:
            finding = self._first_finding(step)
            outcome.by_rank &= step.pairing.by_rank
            outcome.compared += len(step.pairing.pairs)
            outcome.left_out += len(step.pairing.runs[0].keys() | step.pairing.runs[1].keys()) - len(step.pairing.pairs)
            self._memory.differences = step.as_earlier()
            outcome.resolution[number] = median(step.resolutions or [rules.SCALE_ROUNDINGS * step.roundoff])
        else:
            finding = next((each for each in forward.data(step) if each.share > 1), None)
        if finding is not None:
            suspect = Suspect(finding.point, finding.rank, finding.share)
            outcome.mismatch, outcome.cause = (
                step.order.difference(suspect, finding.message + when, number),
                finding.cause,
            )

    def _first_finding(self, step: Step) -> Finding | None:
        if finding := self._first(chain(forward.data(step), self._weights.findings(step, Phase.WEIGHTS))):
            return finding
        if weights := [each for point in step.points(Phase.WEIGHTS) for each in step.readings(point)]:
            self._memory.weights = step.weights = Drift(weights, step.ran[0] & step.ran[1])
        if finding := self._first(forward.Forward(step).findings()):
            return finding
        finding = self._first(backward.findings_of(step))
        finding = finding and (gradients.cut_before(step, finding) or finding)
        lost = gradients.lost(step)
        if finding or lost:
            return min(filter(None, (lost, finding)), key=lambda each: step.position(each.point))
        self._weights.note_gradients(step)
        if finding := self._first(chain(gradients.findings_of(step), self._weights.findings(step, Phase.UPDATE))):
            return finding
        if weights := [each for point in step.points(Phase.UPDATE) for each in step.readings(point)]:
            self._memory.weights = Drift(weights, step.ran[0] & step.ran[1])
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
                for reading in step.readings(point):
                    steps = self.outcome.errors["output" if point.kind == OUTPUT else "gradient"].setdefault(
                        point.module, {}
                    )
                    steps[number] = max(steps.get(number, 0), reading.error if all(reading.finite) else 2.0)


def _why_undecided(step: Step, earlier: dict[Point, Sources]) -> str | None:
    outputs = [point for point in step.pairing.pairs if point.kind == OUTPUT]
    if 2 * sum(not step.readings(point) for point in outputs) > len(outputs):
        return "both runs are full of NaN or Inf"
    errors = [sources.error for point, sources in earlier.items() if point.kind == OUTPUT]
    if errors and median(errors) > rules.DRIFTED:
        return f"the runs have drifted more than {findings.percent(rules.DRIFTED)} apart"
    return None


def _require_one_model(step: Step) -> None:
    pairing = step.pairing
    alike, unlike = (sum(point.phase == Phase.WEIGHTS for point in each) for each in (pairing.pairs, pairing.unlike))
    if unlike > alike:
        raise RecordingError(f"these are different models: {unlike} of {alike + unlike} weights differ in shape")
    if not any(
        point.phase == Phase.DATA or point.kind == OUTPUT for point in pairing.pairs | dict.fromkeys(pairing.unlike)
    ):
        raise RecordingError("these are different models: no module has the same name in both")
