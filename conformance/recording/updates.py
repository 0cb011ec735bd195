"""Judges the initial weights, and each change of the weights against the gradients that caused it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import numpy as np

from conformance.locate import Phase, Point
from conformance.recording import allowances as rules
from conformance.recording import findings
from conformance.recording.allowances import Allowance
from conformance.recording.findings import Finding, judged, percent, within
from conformance.recording.frames import GRADIENT, UPDATED, shrunk, size_of
from conformance.recording.pairing import Values
from conformance.recording.readings import DEVIATION, MEDIAN_ERROR, Reading, norm
from conformance.recording.step import Step

# A parameter's module, and its name there.
Name = tuple[str, str]

# Projections, each of many elements.
_MOVED = 24
# Matrices, from which their spread can be told.
_MANY = 8


class Weights:
    """Follows the weights from step to step."""

    def __init__(self) -> None:
        self._last: dict[Name, list[Reading]] = {}
        # The largest so far, since an optimizer remembers.
        self._gradient_errors: defaultdict[Name, float] = defaultdict(float)

    def note_gradients(self, step: Step) -> None:
        for point in {*step.pairing.runs[0], *step.pairing.runs[1]}:
            if point.phase == Phase.GRADIENTS:
                error = max((rules.as_source(each).error for each in step.readings(point)), default=1.0)
                self._gradient_errors[_name(point)] = max(self._gradient_errors[_name(point)], error)

    def findings(self, step: Step, phase: Phase) -> Iterator[Finding]:
        stretches: list[tuple[float, float]] = []
        changes: list[tuple[Finding, Callable[[int], Finding]]] = []
        for point in step.points(phase):
            readings, last = step.readings(point), self._last.get(_name(point))
            if not readings:
                continue
            self._last[_name(point)] = readings
            u = rules.roundoff([*readings[0].pair.dtypes, *["tf32"] * step.has_tf32], rules.EXACT)
            if last is None:
                yield from (
                    judged(each, Allowance(max(u, rules.FINEST), math.inf), findings.INITIAL_WEIGHTS)
                    for each in readings
                )
            else:
                gradient_error = self._gradient_errors[_name(point)]
                for before, after in zip(last, readings, strict=False):
                    with_flips = partial(_change, before, after, u, gradient_error, step.pairing.frames[0].optimizer)
                    changes.append((with_flips(0), with_flips))
                stretches += _stretch(last[0], readings[0], u, gradient_error)
        is_rare = len({finding.point for finding, _ in changes if finding.share > 1}) <= rules.SPARE_FLIPS
        for finding, judge in changes:
            yield judge(rules.SPARE_FLIPS) if is_rare and finding.share > 1 else finding
        if len(stretches) >= _MANY:
            yield _common_stretch(phase, stretches)


def _stretch(before: Reading, after: Reading, u: float, gradient_error: float) -> Iterator[tuple[float, float]]:
    """The logarithm of the length of a matrix's change in B over that in A, and how much of it is explained."""
    lengths = [norm(each) for each in map(_difference, before.pair.sums, after.pair.sums)]
    if after.pair.columns > 1 and min(lengths) > 0 and all(before.finite + after.finite):
        # A rounding is at right angles to the change, until it is large enough to swallow it.
        rounding = (rules.ONE_ROUNDING * u * max(after.norms) / max(lengths)) ** 2
        allowed = rules.UPDATE_ROUNDINGS * rounding + rules.OPTIMIZER_ROUNDINGS * max(u, rules.FINEST)
        yield math.log(lengths[1] / lengths[0]), allowed + rules.UPDATE_GAIN * gradient_error


def _common_stretch(phase: Phase, stretches: list[tuple[float, float]]) -> Finding:
    """Chance hides another learning rate, or lost moments, in each matrix, but not in the median of all."""
    common, allowed = map(median, zip(*stretches, strict=True))
    spread = DEVIATION * median(abs(each - common) for each, _ in stretches)
    allowed += rules.SCALE_STANDARD_ERRORS * MEDIAN_ERROR * spread / math.sqrt(len(stretches))
    words = f"B's changes are {math.exp(common):.4g} times as long as A's, and {within(math.expm1(min(allowed, 9)))}."
    return Finding(Point(phase, "", "changes of all weights"), 0, abs(common) / allowed, findings.OPTIMIZER, words)


def _change(before: Reading, after: Reading, u: float, gradient_error: float, optimizer: str, flips: int) -> Finding:
    if not all(after.finite):
        return judged(after, Allowance(u, u), findings.OPTIMIZER)
    tests = _tests(before, after, u, gradient_error, optimizer, flips) if after.error and all(before.finite) else ()
    share, observation = max(tests, default=(0.0, ""))
    return Finding(after.pair.point, after.pair.rank() if share > 1 else 0, share, findings.OPTIMIZER, observation)


def _tests(
    before: Reading, after: Reading, u: float, gradient_error: float, optimizer: str, flips: int
) -> Iterator[tuple[float, str]]:
    """Shares of an allowance, each with its words: for the changes' difference, their lengths, and their decay."""
    first, second = map(_difference, before.pair.sums, after.pair.sums)
    lengths = norm(first), norm(second)
    if not (length := max(lengths)):
        return
    # From here on, all is in shares of the longer change.
    error, freedom = norm(second - first) / length, min(after.freedom, first.size)
    chance = rules.chance(rules.SCALE_STANDARD_ERRORS, freedom)
    rounding = rules.UPDATE_ROUNDINGS * u * max(after.norms) / length + rules.OPTIMIZER_ROUNDINGS * max(u, rules.FINEST)
    drift = rules.update_drift(gradient_error, flips / after.pair.elements, after.pair.columns == 1, optimizer)
    allowed = chance * (rounding + drift)
    yield error / allowed, f"Its changes differ by {percent(error)}, and {within(allowed)}."
    if after.pair.columns == 1:
        return

    # Even in 16 bits, rounding does not hold a whole matrix still.
    still = rules.EXACT * max(after.norms)
    moved = np.count_nonzero(np.abs(first + second) > still)
    if min(lengths) < still and moved > _MOVED and gradient_error < 1 and len(set(after.pair.dtypes)) == 1:
        yield math.inf, f"Only {'AB'[lengths[0] < still]} changes it."
    # Signs that flip leave the length of a change as it is, and have no direction.
    noise, inherited = min(error, drift), rules.UPDATE_GAIN * gradient_error
    allowed = chance * rounding + inherited + noise * (rules.SCALE_STANDARD_ERRORS / math.sqrt(freedom) + noise)
    words = f"B's change is {lengths[1] / lengths[0]:.4g} times as long as A's." if lengths[0] else "Only B changes it."
    yield abs(lengths[1] - lengths[0]) / length / allowed, words
    growth = [new - old for old, new in zip(before.norms, after.norms, strict=True)]
    allowed = rounding + inherited + noise / 2 + before.error
    words = f"Its norm changes by {growth[0]:.4g} in A and by {growth[1]:.4g} in B, as under another weight decay."
    yield abs(growth[1] - growth[0]) / length / allowed, words


def _difference(old: Values, new: Values) -> Values:
    """Of the projections, at the smaller of the two sizes."""
    size = max(size_of(old), size_of(new))
    difference: Values = np.subtract(shrunk(new, size), shrunk(old, size))[:-1]
    return difference


def _name(point: Point) -> Name:
    return point.module, point.tensor.removeprefix(GRADIENT).removeprefix(UPDATED)
