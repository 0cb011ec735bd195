"""The report of a job as text: what will be checked, and later what was found."""

import textwrap
from collections.abc import Sequence

from conformance.job.report import JobReport, LayoutResult, Saving
from conformance.report.model import CONFORMS

_WIDTH = 120


def describe_plan(report: JobReport, *, trains: bool = True) -> str:
    device, flags = report.device, report.flags
    caveat = " No hardware: this shows nothing of CANN's numerics or speed." if device.emulated else ""
    title = f"Checking a job of world size {report.world_size} on {device.label}, seed {report.seed}.{caveat}"
    title = title if trains else f"A job of world size {report.world_size}."
    lists = [
        _wrapped("Running the code of", report.against.label if report.against else ""),
        _wrapped("Features", ", ".join(report.features) or "none"),
        _wrapped("Modelled", " ".join(flags.modelled)),
        _wrapped("Passed over", " ".join(flags.passed_over)),
    ]
    return _paragraphs(title, _lines(*lists), _not_modelled(report), _shrunk(report), _notes(report))


def describe_outcome(report: JobReport, known_notes: int = 0) -> str:
    """The first `known_notes` were printed with the plan."""
    rows = [(layout.name, _losses(layout), _worst_error(layout), layout.verdict) for layout in report.layouts]
    return _paragraphs(
        *(_failure(layout, report.replay) for layout in report.layouts if layout.message or not report.findings),
        *(finding.describe() for finding in report.findings),
        _table([("layout", "loss", "worst error / bound", "verdict"), *rows]),
        _savings(report.savings),
        _lines(*(_wrapped("Note", note) for note in report.notes[known_notes:]), *_of_against(report)),
        f"{report.headline} ({report.seconds:.0f} s)",
    )


def _of_against(report: JobReport) -> list[str]:
    if not report.against:
        return []
    return [
        *(_wrapped("Rounding", difference) for difference in report.rounding),
        *(_wrapped("Would not start", refusal) for refusal in report.refusals),
        *(_wrapped("Not checked", part) for part in report.partial),
        _wrapped("Stand-ins of ours that were used", ", ".join(report.stand_ins) or "none"),
    ]


def _notes(report: JobReport) -> str:
    refusals = (_wrapped("Would not start", refusal) for refusal in report.refusals)
    return _lines(*(_wrapped("Note", note) for note in report.notes), *refusals)


def _not_modelled(report: JobReport) -> str:
    grouped: dict[str, list[str]] = {}
    for flag in sorted(report.flags.not_modelled, key=lambda flag: flag.changes_computation):
        hint = f". Did you mean {flag.suggestion}?" if flag.suggestion else ""
        effect = "[partial] " if flag.changes_computation else ""
        grouped.setdefault(f"{effect}{flag.reason}{hint}", []).append(flag.flag)
    lines = [_wrapped(f"  {' '.join(names)}", reason) for reason, names in grouped.items()]
    return _lines("Not modelled:", *lines) if lines else ""


def _shrunk(report: JobReport) -> str:
    full = {row.what: row.full for layout in report.layouts for row in layout.shrunk}
    columns = [{**full, **{row.what: row.small for row in layout.shrunk}} for layout in report.layouts]
    header = ("shrunk", "your job", *(f"layout {number}" for number in range(1, len(columns) + 1)))
    return _table([header, *((what, full[what], *(column[what] for column in columns)) for what in full)])


def _failure(layout: LayoutResult, replay: str) -> str:
    if layout.message:
        return f"NOT RUN {layout.name}: {layout.message}"
    if not layout.mismatch:
        return ""
    place = f"  first difference: {layout.mismatch.place}" if layout.mismatch.place else ""
    return _lines(f"FAILS {layout.name}", place, textwrap.indent(layout.mismatch.message, "  "), f"  replay: {replay}")


def _losses(layout: LayoutResult) -> str:
    return " ".join("nan" if loss is None else f"{loss:.3f}" for loss in layout.losses.get("job", ())) or "-"


def _worst_error(layout: LayoutResult) -> str:
    if layout.worst_share_of_bound is not None:
        return f"{layout.worst_share_of_bound:.3f}"
    return "identical bits" if layout.verdict == CONFORMS else "-"


def _savings(savings: Sequence[Saving]) -> str:
    if not savings:
        return ""
    rows = [("feature", "saves on", "measured on the small model", "estimated at full size")]
    for saving in savings:
        saved, estimated = saving.baseline - saving.measured, saving.estimated_saving_at_full_size
        measured = f"{_size(saved)} of {_size(saving.baseline)} ({saved / saving.baseline:.1%})"
        rows.append((saving.feature, saving.what, measured, "-" if estimated is None else f"~{_size(estimated)}"))
    return _lines(
        f"Savings per rank, each feature alone (they overlap), measured at {savings[0].layout}:", _table(rows)
    )


def _size(count: float) -> str:
    power = next((power for power in (3, 2, 1) if abs(count) >= 1024**power), 0)
    return f"{count / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return _lines(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _wrapped(label: str, text: str) -> str:
    line = f"{label}: {text}" if text else ""
    return textwrap.fill(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False)


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))


def _paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
