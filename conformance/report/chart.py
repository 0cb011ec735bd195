"""Loss curves, placed for an SVG whose axes and labels the page draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

Curves = Mapping[str, Sequence[float | None]]
Point = tuple[float, float]

# The plot within a picture of 320 by 170.
LEFT, RIGHT, TOP, BOTTOM = 52, 308, 10, 144
_MOST_STEP_LABELS = 8


@dataclass(frozen=True)
class Chart:
    title: str
    # By who trained: the stretches between losses that are not finite.
    lines: dict[str, list[list[Point]]]
    step_labels: list[tuple[float, int]]
    loss_labels: list[tuple[float, str]]
    remark: str


def chart_of(title: str, curves: Curves) -> Chart | None:
    """None if there is no finite loss to draw."""
    values = [value for curve in curves.values() for value in curve if value is not None]
    if not values:
        return None
    steps, ticks = max(map(len, curves.values())), _ticks(min(values), max(values))

    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - 0.5) / steps, 1)

    def y(loss: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (loss - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    def stretches(curve: Sequence[float | None]) -> list[list[Point]]:
        runs = groupby(enumerate(curve, 1), lambda point: point[1] is not None)
        return [[(x(step), y(loss)) for step, loss in run if loss is not None] for is_finite, run in runs if is_finite]

    return Chart(
        title,
        # Stock lies underneath.
        {name: stretches(curves[name]) for name in sorted(curves, key=lambda name: name != "stock")},
        [(x(step), step) for step in range(1, steps + 1, math.ceil(steps / _MOST_STEP_LABELS))],
        [(y(tick), f"{tick:.6g}") for tick in ticks],
        _remark(curves),
    )


def _ticks(lowest: float, highest: float) -> list[float]:
    """Two to six round values that enclose both."""
    span = max(highest - lowest, abs(highest) / 1000, 1e-6)
    power = 10.0 ** math.floor(math.log10(span / 4))
    unit = next(multiple * power for multiple in (1, 2, 5, 10, 20) if multiple * power >= span / 4)
    first = math.floor(lowest / unit)
    return [index * unit for index in range(first, max(math.ceil(highest / unit), first + 1) + 1)]


def _remark(curves: Curves) -> str:
    steps = list(zip(*curves.values(), strict=False))
    finite = [[loss for loss in losses if loss is not None] for losses in steps]
    if lost := [step for step, losses in enumerate(steps, 1) if None in losses]:
        return f"Not finite at step {lost[0]}."
    gap = max((max(losses) - min(losses) for losses in finite), default=0)
    return f"The largest gap is {gap:.2g}." if gap else "Equal at every step."
