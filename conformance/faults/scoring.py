"""Tries faults, and decides what counts as a catch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.faults.fault import Fault
from conformance.faults.planting import PlantingError
from conformance.faults.runner import Run, RunError, Verdict, contract_file_exists, is_named, perform
from conformance.run.devices import Device
from conformance.run.settings import Settings

CAUGHT, MISSED, INVALID, NOT_RUN = "caught", "missed", "invalid", "not run"

# What an edit raises when the names that it uses have changed.
_MISFITS = re.compile(r"^(?:E +)?((?:Name|UnboundLocal|Import|ModuleNotFound|Attribute|Type)Error):.*", re.MULTILINE)


@dataclass(frozen=True)
class Terms:
    seed: int
    hints: bool
    shrink_seconds: int
    # How long a fault that is meant to hang is waited for. The others get the gate's own limit.
    hang_seconds: int


@dataclass(frozen=True)
class Outcome:
    fault: Fault
    verdict: str
    catch: Verdict | None = None
    hinted: bool = False
    # Up to and including the catch and its shrinking, without start-up.
    contracts: int = 0
    cases: int = 0
    seconds: float = 0.0
    # Why it is invalid or was not run.
    reason: str | None = None


def attempt(fault: Fault, device: Device, terms: Terms) -> Outcome:
    """Runs the contracts of the fault's feature until one fails. A catch still has to be confirmed."""
    run = replace(_run(device, terms, fault.hangs), edits=fault.edits)
    run = replace(run, options=[*run.options, "--only", fault.feature])
    try:
        verdicts = perform(replace(run, contracts=[fault.hint])) if _has_hint(fault, terms) else []
        if all(verdict.passed for verdict in verdicts):
            verdicts += perform(run)
    except (PlantingError, RunError) as error:
        return Outcome(fault, INVALID, reason=str(error))
    catch = next((verdict for verdict in verdicts if not verdict.passed), None)
    cases, seconds = sum(verdict.cases for verdict in verdicts), sum(verdict.seconds for verdict in verdicts)
    outcome = Outcome(fault, MISSED, None, False, len(verdicts), cases, seconds)
    if catch is None:
        return outcome
    for misfit in _MISFITS.finditer(catch.message or ""):
        if misfit[1] != fault.raises:
            return replace(outcome, verdict=INVALID, reason=f"the edit no longer fits: {misfit[0]}")
    return replace(outcome, verdict=CAUGHT, catch=catch, hinted=terms.hints and is_named(catch.contract, fault.hint))


def confirmed(outcomes: Sequence[Outcome], device: Device, terms: Terms) -> list[Outcome]:
    """Keeps only the catches whose contract passes without the fault, under the same limit for a hang."""
    passing: set[tuple[str, bool]] = set()
    problem = "it does not pass without the fault"
    for hangs in (False, True):
        if names := sorted({each.catch.contract for each in outcomes if each.catch and each.fault.hangs == hangs}):
            try:
                verdicts = perform(replace(_run(device, terms, hangs), contracts=names))
                passing |= {(verdict.contract, hangs) for verdict in verdicts if verdict.passed}
            except RunError as error:
                problem = f"without the fault, {error}"
    return [
        replace(each, verdict=INVALID, catch=None, reason=f"{each.catch.contract} failed, but {problem}")
        if each.catch and (each.catch.contract, each.fault.hangs) not in passing
        else each
        for each in outcomes
    ]


def _has_hint(fault: Fault, terms: Terms) -> bool:
    return terms.hints and contract_file_exists(fault.hint)


def _run(device: Device, terms: Terms, hangs: bool) -> Run:
    hang_seconds = terms.hang_seconds if hangs else round(Settings().hang_seconds)
    return Run(["--device", device.kind, "--seed", str(terms.seed)], (), hang_seconds, terms.shrink_seconds)
