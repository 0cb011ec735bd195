"""Results as Markdown: a section for each setting, and in it a table for each row."""

from collections.abc import Iterable, Iterator

from benchmarks.results import LAUNCHES, SYNCS, TIME, Figure, RowResult, Setting
from benchmarks.rows import ROWS


def markdown(results: list[RowResult]) -> str:
    return "\n".join(line for setting, rows in by_setting(results).items() for line in _section(setting, rows))


def by_setting(results: list[RowResult]) -> dict[Setting, list[RowResult]]:
    """Settings in the order in which they were first measured, and rows in their usual one."""
    known = [result for name in ROWS for result in results if result.row == name]
    settings = dict.fromkeys(result.setting for result in results if result.row in ROWS)
    return {setting: [result for result in known if result.setting == setting] for setting in settings}


def title(setting: Setting) -> str:
    threads = [f"{setting.threads} thread{'s' * (setting.threads > 1)}"] if setting.device == "cpu" else []
    return ", ".join([setting.device, *threads, *(["tiny size"] if setting.size == "tiny" else [])])


def ratio_text(figure: Figure, ratio: float) -> str:
    return f"{1 / ratio:.2f}x" if figure.as_speedup else f"{ratio:.{2 if figure.quantity == TIME else 3}f}"


def amount(quantity: str, value: float) -> str:
    if quantity in (LAUNCHES, SYNCS):
        return f"{value:,.0f}"
    number, unit = (value * 1000, "ms") if quantity == TIME else (value / 2**20, "MiB")
    return f"{number:,.0f} {unit}" if number >= 100 else f"{number:#.3g} {unit}"


def _section(setting: Setting, results: list[RowResult]) -> Iterator[str]:
    versions = _listed(f"{name} {version}" for result in results for name, version in result.versions.items())
    commands = _listed(f"`{result.command}`" for result in results)
    yield from (f"## Figures: {title(setting)}", "", f"{setting.hardware}; {versions}.", f"From {commands}.", "")
    for result in results:
        yield from (f"### {ROWS[result.row].title}", "")
        yield from ("| Case | Ours | Baseline | Ratio (quartiles) | Target | Others |", "|---|---|---|---|---|---|")
        yield from (f"| {' | '.join(_cells(figure))} |" for figure in result.figures)
        yield from ("", " ".join(result.notes), "") if result.notes else ("",)


def _cells(figure: Figure) -> list[str]:
    def named(contender: str) -> str:
        return f"{contender}: {amount(figure.quantity, figure.typical(contender))}"

    ratio = "" if figure.ratio is None else f"**{ratio_text(figure, figure.ratio)}**"
    if figure.quartiles:
        low, high = sorted(figure.quartiles, reverse=figure.as_speedup)
        ratio += f" ({ratio_text(figure, low)} to {ratio_text(figure, high)})"
    target = ""
    if figure.at_most is not None:
        bound = f"at least {1 / figure.at_most:.3g}x" if figure.as_speedup else f"at most {figure.at_most:.3g}"
        target = f"{bound}: {'met' if figure.met else '**missed**'}"
    others = "; ".join(named(name) for name in figure.samples if name not in (figure.ours, figure.baseline))
    ours = amount(figure.quantity, figure.typical(figure.ours))
    return [f"{figure.case}: {figure.quantity}", ours, named(figure.baseline), ratio, target, others]


def _listed(items: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(items))
