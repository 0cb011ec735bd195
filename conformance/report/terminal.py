"""The report as text."""

from collections import Counter
from itertools import zip_longest

from conformance.report.model import CONFORMS, FAILS, NOT_RUN, UNSUPPORTED, ContractResult, FeatureResult, Report
from conformance.run.evidence import Saving
from conformance.run.settings import FEATURES, SAVING_FEATURES, Settings

_COLUMNS = ("feature", "cases", "worst error / bound", "measured saving", "device", "verdict")


def headline(settings: Settings) -> str:
    device = settings.device
    chip = f", chip {device.chip}" if device.chip else ""
    caveat = ". No hardware: this shows nothing of CANN's numerics or speed" if device.emulated else ""
    return f"Judging {settings.name} on {device.label}{chip}, {settings.depth} depth, seed {settings.seed}{caveat}."


def render(report: Report) -> str:
    failures = [_failure(contract) for contract in report.contracts if contract.verdict == FAILS]
    failures = [finding.describe() for finding in report.findings] or failures
    return "\n\n".join(part for part in (*failures, _table(report), _remarks(report), conclusion(report)) if part)


def describe_saving(saving: Saving) -> str:
    return f"{1 - saving.share:.1%} of {saving.what}"


def _failure(contract: ContractResult) -> str:
    lines = [f"FAILS {contract.name}"]
    if contract.evidence.smallest_case:
        lines.append(f"  smallest case: {contract.evidence.smallest_case}")
    return "\n".join([*lines, f"  replay: {contract.replay}"])


def _table(report: Report) -> str:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for feature in report.features:
        cells = (
            [feature.name],
            [str(feature.cases)],
            [_worst_error(feature)],
            [describe_saving(saving) for saving in feature.savings] or ["-"],
            [report.settings.device.label],
            [feature.verdict, *(["in part"] if feature.verdict == CONFORMS and feature.names_not_judged else [])],
        )
        rows += zip_longest(*cells, fillvalue="")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _worst_error(feature: FeatureResult) -> str:
    if feature.worst_share_of_bound is not None:
        return f"{feature.worst_share_of_bound:.4f}"
    return "identical bits" if feature.verdict == CONFORMS else "-"


def _remarks(report: Report) -> str:
    left_out = Counter(
        (contract.verdict, contract.message or "no result")
        for contract in report.contracts
        if contract.verdict not in (CONFORMS, FAILS, UNSUPPORTED)
    )
    counts = sum((Counter(contract.evidence.counts) for contract in report.contracts), Counter[str]())
    lines = [
        f"{NOT_RUN}: {message} ({_contracts(count)})" if verdict == NOT_RUN else f"{message} ({_contracts(count)})"
        for (verdict, message), count in left_out.items()
    ]
    for reason, times in _unsupported(report).items():
        among = sum(reason in contract.evidence.unsupported for contract in report.contracts)
        lines.append(f"{UNSUPPORTED}: {reason} ({times} call{'s' * (times != 1)} in {_contracts(among)})")
    return "\n".join([*lines, *(f"{what}: {times}" for what, times in counts.items())])


def _unsupported(report: Report) -> Counter[str]:
    return sum((Counter(contract.evidence.unsupported) for contract in report.contracts), Counter[str]())


def conclusion(report: Report) -> str:
    subject, where = report.settings.name, f"on {report.settings.device.label} ({report.seconds:.0f} s)"
    if report.verdict == NOT_RUN:
        return f"No verdict {where}: {report.incomplete or _why_no_verdict(report)}."
    verdict = f"{subject} {'conforms' if report.verdict == CONFORMS else 'DOES NOT CONFORM'} {where}."
    judged = [feature for feature in report.features if feature.verdict in (CONFORMS, FAILS)]
    if report.findings:
        verdict += f" Findings: {len(report.findings)}."
    if report.settings.against:
        verdict += f" Stand-ins used: {', '.join(report.stand_ins) or 'none'}."
    if len(judged) < len(SAVING_FEATURES if report.settings.against else FEATURES):
        verdict += f" Judged: only {', '.join(feature.name for feature in judged)}."
    if unjudged := sorted({name for feature in judged for name in feature.names_not_judged}):
        verdict += f" Not judged: {', '.join(unjudged)}."
    if reasons := _unsupported(report):
        verdict += f" Unsupported: {'; '.join(sorted(reasons))}."
    left_out = sum(contract.verdict == NOT_RUN for contract in report.contracts)
    return f"{verdict} Not run: {_contracts(left_out)}." if left_out else verdict


def _why_no_verdict(report: Report) -> str:
    def state(feature: FeatureResult) -> str:
        own = [c for c in report.contracts if c.features == [feature.name] and c.verdict == feature.verdict]
        reason = own[0].message if own else "no contract of it applies"
        return f"{feature.name} was not judged ({reason})"

    begun = [feature for feature in report.features if feature.contracts_run]
    return "; ".join(map(state, report.unanswered or begun)) or "no contract ran"


def _contracts(count: int) -> str:
    return f"{count} contract{'s' * (count != 1)}"


def printable(value: object) -> str:
    """Text from a file, which must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))
