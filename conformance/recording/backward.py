"""Judges each gradient that passes between the modules in one step."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import partial

import numpy as np

from conformance.locate import INPUT_GRADIENT, OUTPUT_GRADIENT, Phase, Point
from conformance.recording import allowances as rules
from conformance.recording import findings
from conformance.recording.allowances import Allowance, Sources, largest
from conformance.recording.findings import Finding, percent, within
from conformance.recording.readings import Reading
from conformance.recording.step import Step, twin
from conformance.recording.structure import nearest
from conformance.recording.trail import Trail


def findings_of(step: Step) -> Iterator[Finding]:
    points = step.points(Phase.BACKWARD)
    trail = Trail(points)
    loss_factor = _loss_factor(
        next((each for point in points for each in step.readings(point)[:1] if _is_large(each)), None)
    )
    step.read_again(points, loss_factor)
    for point in points:
        readings = step.readings(point)
        if step.is_left_out(point.module) or twin(point) in step.doubted:
            continue
        if point.kind == OUTPUT_GRADIENT:
            trail.enter(point)
        maker = step.order.culprit(point)
        if not readings:
            continue
        # The gradient of the loss itself is the script's choice, and excuses nothing.
        if not _is_large(readings[0]) and (not maker or loss_factor != 1):
            yield from (finding for each in readings if not maker for finding in _weights_of_losses(step, each))
            continue
        before = trail.readings(maker)
        is_loss = not maker and not any(map(_is_large, before))
        finding, _ = step.worst(readings, partial(_allowance, step, point, maker, trail, is_loss))
        # A scaler's overflow is there to be skipped.
        if all(all(each.finite) for each in readings) or not step.is_scaled:
            yield finding._replace(cause=findings.LOSS) if is_loss else finding
        trail.add(readings)
        if point.tensor == OUTPUT_GRADIENT:
            step.operands.setdefault((Phase.BACKWARD, point.module), []).extend(readings)
        if point.kind == INPUT_GRADIENT:
            step.backward[maker] = largest([step.backward.get(maker, Sources()), trail.since(maker)])
    step.backward[""] = trail.since("")


def _allowance(step: Step, point: Point, maker: str, trail: Trail, is_loss: bool) -> Allowance:
    reading, forward, structure = step.readings(point)[0], nearest(step.forward, maker, Sources()), step.structure
    if maker in structure.layers and maker not in structure.norms and trail.has_inputs_of(maker):
        cancellation = step.weights.cancellation(maker, trail.readings(maker)[:1], reading)
        rule = rules.POINTWISE_BACKWARD if maker in structure.convolutions else rules.PRODUCT_BACKWARD
        return step.allowance(point, rule, largest([trail.since(maker), step.weights.of(maker)]), cancellation)
    if maker in structure.parents and (last := trail.hands_on(maker, reading)):
        return step.allowance(point, rules.HANDED_ON, last)
    sources = largest([trail.since(maker), forward._replace(error=forward.peak)])
    if maker in step.routing and step.weights.has_drifted:
        sources = sources._replace(scale=max(sources.scale, _error_of_one_expert(step, maker, reading, forward)))
    is_pointwise = maker in step.pointwise or maker in structure.norms
    rule = rules.LOSS if is_loss else rules.POINTWISE_BACKWARD if is_pointwise else rules.CODE_BACKWARD
    allowed = step.allowance(point, rule, sources, step.sharpnesses.get(maker, 1))
    if is_loss and not allowed.has_drifted:
        return allowed._replace(error=min(allowed.error, rules.MOST_LOSS_ERROR))
    if maker in step.routing and forward.error:
        return allowed.with_flips(forward.error, reading)
    # Where an operation in place hides the gradient of an output, its caller's code counts as the module's.
    return (
        allowed
        if maker in structure.smooth and trail.has_inputs_of(maker)
        else allowed.with_kinks(forward.error, reading)
    )


def _error_of_one_expert(step: Step, maker: str, reading: Reading, forward: Sources) -> float:
    """Drift in one row of a router scales all of that expert's tokens alike, which the median token does not show."""
    given = step.operands.get((Phase.FORWARD, maker))
    share = reading.pair.rows / given[0].pair.rows if given else 1
    return forward.error / math.sqrt(share) if share < 1 else 0.0


def _weights_of_losses(step: Step, reading: Reading) -> Iterator[Finding]:
    """The gradient of a loss is the weight of its microbatch. Those may differ by one factor, and no more."""
    point, losses = reading.pair.point, step.readings(twin(reading.pair.point))
    if step.pairing.by_rank and point.tensor.endswith("loss") and reading.pair.elements > 1 and all(reading.norms):
        allowed = step.allowance(point, rules.LOSS, largest(map(rules.as_source, losses))).error
        words = f"The microbatches' weights differ by {percent(reading.noise)}, and {within(allowed)}."
        yield Finding(point, reading.pair.rank(), reading.noise / allowed, findings.LOSS, words)


def _loss_factor(first: Reading | None) -> float:
    """Losses are scaled for fp16, and averaged before or after backward. The parameters' gradients show a wrong one."""
    if first is None or abs(first.scale) < math.log(1.1) or first.noise > rules.GROSS or not all(first.norms):
        return 1.0
    larger = math.exp(abs(first.scale))
    nearest = float(Fraction(larger).limit_denominator(8))
    return float((nearest if math.isclose(nearest, larger, rel_tol=0.005) else larger) ** np.sign(first.scale))


def _is_large(reading: Reading) -> bool:
    return reading.pair.columns > 1 or reading.buckets > 1
