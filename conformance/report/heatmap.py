"""Errors by depth and step, placed for an SVG whose cells and labels the page draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

WIDTH, LEFT, TOP, ROW = 960, 330, 22, 13
_MOST_ROWS, _MOST_COLUMNS, _MOST_STEP_LABELS, _LONGEST_LABEL = 100, 100, 12, 52
_SHADES = 20
_TITLES = {"output": "Outputs, as forward makes them", "gradient": "Gradients, as backward makes them"}


class Cell(NamedTuple):
    x: float
    width: float
    # From 0 to 1.
    shade: float


class Row(NamedTuple):
    y: int
    label: str
    tooltip: str
    cells: list[Cell]
    is_named: bool


@dataclass(frozen=True)
class Heatmap:
    title: str
    height: int
    rows: list[Row]
    step_labels: list[tuple[float, int]]
    # Shades, with the errors that they stand for.
    legend: list[tuple[float, str]]
    # The column of the first difference.
    mark: Cell | None


def of(report: Mapping[str, Any]) -> list[Heatmap]:
    """`report` is `compare`'s JSON."""
    mismatch, errors = report["mismatch"], report.get("errors", {})
    marked = mismatch and ("gradient" if mismatch["tensor"].startswith("gradient") else "output")
    return [
        _heatmap(
            title, report["steps"], errors[kind], (mismatch["module"], mismatch["step"]) if kind == marked else None
        )
        for kind, title in _TITLES.items()
        if errors.get(kind)
    ]


def _heatmap(
    title: str, steps: Sequence[int], errors: Mapping[str, Sequence[float | None]], named: tuple[str, int] | None
) -> Heatmap:
    """Where there are too many modules or steps, a cell shows the worst of several. `named` is a module and a step."""
    found = [error for own in errors.values() for error in own if error] or [1.0]
    high = math.ceil(math.log10(min(max(found), 1)))
    low = min(max(math.floor(math.log10(min(found))), high - 8), high - 2)
    modules, per_column = list(errors), math.ceil(len(steps) / _MOST_COLUMNS)
    per_row, starts = math.ceil(len(modules) / _MOST_ROWS), range(0, len(steps), per_column)
    width = (WIDTH - LEFT - 2) / len(starts)

    def shade(error: float) -> float:
        level = math.ceil(_SHADES * (math.log10(error) - low) / (high - low)) if error else 0
        return min(max(level, bool(error)), _SHADES) / _SHADES

    def cells(group: list[str]) -> list[Cell]:
        worst = (max(error or 0 for name in group for error in errors[name][at : at + per_column]) for at in starts)
        runs = ((level, [column for column, _ in run]) for level, run in groupby(enumerate(map(shade, worst)), _last))
        return [
            Cell(round(LEFT + width * run[0], 1), round(width * len(run), 1), level) for level, run in runs if level
        ]

    rows = []
    for number, start in enumerate(range(0, len(modules), per_row)):
        group = modules[start : start + per_row]
        is_named = named is not None and named[0] in group
        name = (named[0] if named and is_named else group[-1]) or "(the model itself)"
        label = name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}"
        largest = max(error or 0 for each in group for error in errors[each])
        rows.append(Row(TOP + ROW * number, label, f"{', '.join(group)}: up to {largest:.2g}", cells(group), is_named))
    column = steps.index(named[1]) // per_column if named and named[1] in steps else None
    every = math.ceil(len(starts) / _MOST_STEP_LABELS)
    return Heatmap(
        title,
        TOP + ROW * len(rows) + 2,
        rows,
        [(round(LEFT + width * (number + 0.5), 1), steps[starts[number]]) for number in range(0, len(starts), every)],
        [(0, "0"), *((shade(10.0**power), f"{10.0**power:g}") for power in range(low, high + 1))],
        None if column is None else Cell(round(LEFT + width * column, 1), round(width, 1), 1),
    )


def _last(pair: tuple[int, float]) -> float:
    return pair[1]
