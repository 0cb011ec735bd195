"""Writes the tables and the chart, as a page of their own or into a marked part of another."""

from pathlib import Path

from benchmarks import table
from benchmarks.results import BenchmarkError, RowResult

BEGIN, END = "<!-- begin figures -->", "<!-- end figures -->"


def write(path: Path, results: list[RowResult]) -> None:
    path.write_text(_figures(path, results), encoding="utf-8")


def update(path: Path, results: list[RowResult]) -> None:
    before, _, rest = path.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise BenchmarkError(f"{path} needs the lines {BEGIN} and {END}, between which the figures go")
    path.write_text(f"{before}{BEGIN}\n\n{_figures(path, results)}\n{END}{after}", encoding="utf-8")


def _figures(path: Path, results: list[RowResult]) -> str:
    """The chart is saved beside the page, under its name."""
    from benchmarks import chart  # Only now, so that a missing matplotlib gets a message.

    picture = path.with_suffix(".png")
    chart.draw(picture, results)
    return f"![Each figure as a ratio to its baseline]({picture.name})\n\n{table.markdown(results)}"
