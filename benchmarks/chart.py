"""Every ratio as a bar from 1, with its quartiles and its target."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks import table
from benchmarks.results import Figure, RowResult, Setting
from benchmarks.rows import ROWS

_COLOURS = {True: "#2a7ab0", False: "#d9622b", None: "#a9b4bd"}
_LEGEND = {True: "target met", False: "target missed", None: "no target"}
_TICKS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16)
_LINE_INCHES = 0.19
_BANNER: dict[str, Any] = {"color": "white", "fontweight": "bold", "fontsize": 8.5, "va": "center", "zorder": 4}


def draw(path: Path, results: list[RowResult]) -> None:
    lines: list[Setting | str | Figure] = []
    for setting, rows in table.by_setting(results).items():
        lines.append(setting)
        for result in rows:
            lines.append(ROWS[result.row].title)
            lines += [figure for figure in result.figures if figure.ratio]
    canvas = Canvas(figsize=(11, 1.1 + _LINE_INCHES * len(lines)), layout="constrained")
    axes = canvas.subplots()
    reach = [1.0]
    for place, line in enumerate(lines):
        if isinstance(line, Figure):
            reach += _bar(axes, place, line)
        elif isinstance(line, Setting):
            axes.axhspan(place - 0.5, place + 0.5, color="#333333", zorder=3)
            axes.text(0.01, place, table.title(line), transform=axes.get_yaxis_transform(), **_BANNER)
        else:
            axes.axhline(place - 0.5, color="#dddddd", linewidth=0.8)
    axes.set_yticks(range(len(lines)), list(map(_label, lines)), fontsize=8.5)
    for label, line in zip(axes.get_yticklabels(), lines, strict=True):
        label.set_fontweight("bold" if isinstance(line, str) else "normal")
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}" if tick >= 1 else f"1/{1 / tick:g}" for tick in _TICKS])
    axes.set(xlim=(min(reach) / 1.2, max(reach) * 1.2), ylim=(len(lines) - 0.4, -0.6))
    axes.set_xlabel("Ours over the baseline: less is better. Whiskers are quartiles.")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="#eeeeee")
    axes.set_axisbelow(True)
    axes.minorticks_off()
    axes.tick_params(left=False, labeltop=True)
    axes.spines[["left", "right", "top"]].set_visible(False)
    handles = [Patch(color=_COLOURS[met], label=label) for met, label in _LEGEND.items()]
    mark = Line2D([], [], color="black", marker="D", markersize=4, linestyle="", label="target")
    canvas.legend(handles=[*handles, mark], loc="outside upper right", ncols=4, frameon=False, fontsize=9)
    canvas.savefig(path, dpi=100)


def _label(line: Setting | str | Figure) -> str:
    if isinstance(line, Figure):
        return f"{line.case}: {line.quantity}"
    return line if isinstance(line, str) else ""


def _bar(axes: Axes, place: int, figure: Figure) -> list[float]:
    """Returns the ratios that the axis must reach."""
    ratio = figure.ratio
    assert ratio
    axes.barh(place, ratio - 1, left=1, height=0.7, color=_COLOURS[figure.met])
    low, high = figure.quartiles or (ratio, ratio)
    axes.plot([low, high], [place, place], color="black", linewidth=0.9)
    if figure.at_most is not None:
        axes.plot(figure.at_most, place, color="black", marker="D", markersize=4)
    text = f"{table.ratio_text(figure, ratio)}{' as fast as' if figure.as_speedup else ' of'} {figure.baseline}"
    axes.text(1.01, place, text, transform=axes.get_yaxis_transform(), va="center", fontsize=8.5)
    return [low, high, figure.at_most or 1]
