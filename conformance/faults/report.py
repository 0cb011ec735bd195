"""The outcomes as text and as JSON. docs/internals/formats.md specifies the latter."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from conformance.faults.scoring import CAUGHT, INVALID, MISSED, NOT_RUN, Outcome, Terms
from conformance.report.files import versions

FORMAT_VERSION = 1


def describe(outcome: Outcome) -> str:
    fault, catch = outcome.fault, outcome.catch
    lines = [f"{_shown(outcome.verdict):<8}{fault.name} ({fault.feature}, {_device(outcome)}): {fault.symptom}"]
    effort = f"{_count(outcome.contracts, 'contract')}, {_count(outcome.cases, 'case')}, {outcome.seconds:.1f} s"
    if catch:
        lines.append(f"by {catch.contract}")
        lines.append(f"after {effort}{'; a hint put this contract first' if outcome.hinted else ''}")
        lines += [f"smallest case: {catch.smallest_case}"] if catch.smallest_case else []
    else:
        lines += outcome.reason.splitlines() if outcome.reason else [f"passed {effort}"]
    return "\n        ".join(lines)


def overall_verdict(outcomes: Sequence[Outcome], named: Collection[str] = ()) -> str:
    """Faults that were not run spoil the verdict only if there are no others, or none of a `named` fault or feature."""
    found = {outcome.verdict for outcome in outcomes}
    ran = {name for each in outcomes if each.verdict != NOT_RUN for name in (each.fault.name, each.fault.feature)}
    if not ran.issuperset(named):
        found.discard(CAUGHT)
    return next((verdict for verdict in (MISSED, INVALID, CAUGHT) if verdict in found), NOT_RUN)


def headline(outcomes: Sequence[Outcome], seconds: float) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes)
    rest = "".join(
        f", {counts[verdict]} {_shown(verdict)}" for verdict in (MISSED, INVALID, NOT_RUN) if counts[verdict]
    )
    where = f" on {_devices(outcomes)}" if _devices(outcomes) else ""
    return f"{counts[CAUGHT]} of {_count(len(outcomes), 'planted fault')} caught{where}{rest} ({seconds:.0f} s)."


def as_document(
    outcomes: Sequence[Outcome], terms: Terms, seconds: float, named: Collection[str] = ()
) -> dict[str, Any]:
    return {
        "kind": "faults",
        "format_version": FORMAT_VERSION,
        "verdict": overall_verdict(outcomes, named),
        "headline": headline(outcomes, seconds),
        "device": _devices(outcomes),
        "chip": None,
        "seed": terms.seed,
        "seconds": round(seconds, 3),
        "versions": versions(),
        "faults": [_fields(outcome, terms) for outcome in outcomes],
    }


def _fields(outcome: Outcome, terms: Terms) -> dict[str, Any]:
    fault, catch = outcome.fault, outcome.catch
    options = f"--fault {fault.name} --seed {terms.seed}{'' if terms.hints else ' --no-hints'}"
    return {
        "name": fault.name,
        "feature": fault.feature,
        "symptom": fault.symptom,
        "device": _device(outcome),
        "verdict": outcome.verdict,
        "contract": catch.contract if catch else None,
        "hinted": outcome.hinted,
        "contracts_run": outcome.contracts,
        "cases": outcome.cases,
        "seconds": round(outcome.seconds, 3),
        "smallest_case": catch.smallest_case if catch else None,
        "message": catch.message if catch else outcome.reason,
        "replay": f"mindspeed-verify faults {options}",
    }


def _device(outcome: Outcome) -> str:
    return "npu (emulated)" if outcome.fault.emulated else "cpu"


def _devices(outcomes: Sequence[Outcome]) -> str:
    return " and ".join(sorted({_device(outcome) for outcome in outcomes if outcome.verdict != NOT_RUN}))


def _shown(verdict: str) -> str:
    return verdict.upper() if verdict in (MISSED, INVALID) else verdict


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
