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
from conformance.recording.findings import Finding
from conformance.recording.readings import Reading
from conformance.recording.step import Step, twin
from conformance.recording.structure import nearest
from conformance.recording.trail import Trail


def findings_of(step: Step) -> Iterator[Finding]:
    points = step.points(Phase.BACKWARD)
    trail = Trail(points)
    step.loss_factor = _loss_factor(
        next((each for point in points for each in step.readings(point)[:1] if _is_large(each)), None)
    )
    step.read_again(points, step.loss_factor)
    for point in points:
        readings = step.readings(point)
        if step.is_left_out(point.module) or twin(point) in step.doubted:
            continue
        if point.kind == OUTPUT_GRADIENT:
            trail.enter(point)
        if not readings or (step.loss_factor != 1 and readings[0].pair.elements == 1):
            continue
        maker = step.order.culprit(point)
        before = trail.readings(maker)
        is_loss = not maker and not any(map(_is_large, before))
        finding, _ = step.worst(readings, partial(_allowance, step, point, maker, trail, is_loss))
        # A scaler's overflow is there to be skipped.
        if all(all(each.finite) for each in readings) or not step.is_scaled:
            yield finding._replace(cause=findings.LOSS) if is_loss else finding
        trail.add(readings)
        for module in (point.module, maker) if point.kind == INPUT_GRADIENT else (point.module,):
            step.backward[module] = largest([step.backward.get(module, Sources()), trail.since(module)])
    step.backward[""] = trail.since("")


def _allowance(step: Step, point: Point, maker: str, trail: Trail, is_loss: bool) -> Allowance:
    reading, forward = step.readings(point)[0], nearest(step.forward, maker, Sources())
    sources = largest([trail.since(maker), forward._replace(error=forward.peak)])
    if maker in step.structure.layers and trail.has_inputs_of(maker):
        cancellation = step.weights.cancellation(maker, trail.readings(maker)[:1], reading)
        return rules.allowance(rules.LAYER_BACKWARD, step.roundoff, sources, step.earlier(point), cancellation)
    if last := trail.hands_on(maker, reading):
        return rules.allowance(rules.HANDED_ON, step.roundoff, last, Sources())
    rule = rules.LOSS if is_loss else rules.POINTWISE_BACKWARD if maker in step.pointwise else rules.CODE_BACKWARD
    allowed = rules.allowance(rule, step.roundoff, sources, step.earlier(point), step.sharpnesses.get(maker, 1))
    # A ReLU's gradient switches in about as large a share of the elements as its input's error.
    return allowed._replace(jumping=4 * reading.pair.columns * forward.error, jumps=2 * math.sqrt(forward.error))


def _loss_factor(first: Reading | None) -> float:
    """Losses are scaled for fp16, and averaged before or after backward. The parameters' gradients show a wrong one."""
    if first is None or abs(first.scale) < math.log(1.1) or first.noise > rules.GROSS or not all(first.norms):
        return 1.0
    larger = math.exp(abs(first.scale))
    nearest = float(Fraction(larger).limit_denominator(8))
    return float((nearest if math.isclose(nearest, larger, rel_tol=0.005) else larger) ** np.sign(first.scale))


def _is_large(reading: Reading) -> bool:
    return reading.pair.columns > 1 or reading.buckets > 1
