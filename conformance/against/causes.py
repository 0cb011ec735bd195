"""Turns failed contracts into findings, one for each cause."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.against.finding import Finding
from conformance.against.trials import Trial, predicting_failure
from conformance.run.evidence import Evidence
from conformance.run.tracebacks import error_line, last_line_in


@dataclass(frozen=True)
class Failed:
    contract: str
    feature: str
    # The operators that it covers.
    names: Sequence[str]
    message: str
    evidence: Evidence
    replay: str


def findings_of(failures: Sequence[Failed], trials: Sequence[Trial]) -> list[Finding]:
    by_contract = {failure.contract: failure for failure in failures}
    of_probes: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.failed and trial.contract in by_contract:
            root = _root(trial, trials)
            of_probes[root.place or f"{root.probe} {root.flags}"].append(trial)
    probed = {trial.contract for group in of_probes.values() for trial in group}
    others: dict[object, list[Failed]] = defaultdict(list)
    for failure in failures:
        if failure.contract not in probed:
            place = last_line_in("mindspeed", failure.message)
            others[place or tuple(failure.names) or failure.contract].append(failure)
    findings = []
    for cause, group in of_probes.items():
        finding = _of_probes(group, trials, by_contract[group[0].contract].feature)
        also = tuple(failure.contract for failure in others.pop(cause, ()))
        findings.append(replace(finding, seen_by=finding.seen_by + also))
    return [*findings, *map(_of_operator, others.values())]


def _root(trial: Trial, trials: Sequence[Trial]) -> Trial:
    """The simplest failure that explains this one. A crash explains only crashes in the same line."""
    alike = [other for other in trials if not other.failed or other.place == trial.place]
    chain = [trial]
    while (simpler := predicting_failure(alike, [*trial.rests_on, trial.probe], trial.flags)) and simpler not in chain:
        chain.append(trial := simpler)
    return trial


def _of_probes(group: list[Trial], trials: Sequence[Trial], feature: str) -> Finding:
    root = _root(group[0], trials)
    same = sorted((trial for trial in group if trial.probe == root.probe), key=lambda trial: len(trial.flags))
    shown = next((trial for trial in same if _ways_round(trial, trials)), root)
    return Finding(
        title=shown.title,
        feature=feature,
        flags=" ".join(shown.flags),
        expected=shown.expected,
        got=shown.got,
        reproducer=shown.reproducer,
        avoided_by=", or ".join(_ways_round(shown, trials)) or None,
        place=shown.place,
        seen_by=tuple(trial.contract for trial in group),
    )


def _ways_round(failed: Trial, trials: Sequence[Trial]) -> list[str]:
    """The changes of one flag under which the same probe passed."""
    passed = [trial for trial in trials if trial.probe == failed.probe and not trial.failed]
    changes = [set(trial.flags) ^ set(failed.flags) for trial in passed]
    flags = dict.fromkeys(change.pop() for change in changes if len(change) == 1)
    return [f"{'drop' if flag in failed.flags else 'add'} {flag}" for flag in flags]


def _of_operator(group: list[Failed]) -> Finding:
    shown = next((failure for failure in group if failure.evidence.smallest_case), group[0])
    place, case = last_line_in("mindspeed", shown.message), shown.evidence.smallest_case
    return Finding(
        title=f"{' or '.join(shown.names) or shown.contract} {'raises' if place else 'breaks its contract'}",
        feature=shown.feature,
        flags=shown.evidence.flags or "",
        expected=f"what the formula gives{f' for {case}' if case else ''}",
        got=error_line(shown.message) or shown.message.partition("\n")[0],
        reproducer=shown.replay,
        place=place,
        seen_by=tuple(failure.contract for failure in group),
    )
