"""What `compare` found, as the JSON that docs/internals/formats.md specifies."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from conformance.locate import OUTPUT, Phase
from conformance.recording import findings
from conformance.recording.comparison import Outcome
from conformance.recording.reader import Recording
from conformance.report.files import FORMAT_VERSION, versions
from conformance.report.model import CONFORMS, FAILS, NOT_RUN

_NAMES = "AB"
# The error that users are told they can no longer count on finding.
_SOUGHT = 0.01


def document(runs: Sequence[Recording], outcome: Outcome) -> dict[str, Any]:
    mismatch = outcome.mismatch and {**asdict(outcome.mismatch), "cause": outcome.cause}
    return {
        **_about(FAILS if mismatch else CONFORMS, _headline(outcome)),
        "mismatch": mismatch,
        "runs": [
            {
                "folder": str(run.folder),
                "device": run.headers[0].device,
                "torch": run.headers[0].torch,
                "layout": layout,
                "steps": steps,
                "finished": run.finished,
            }
            for run, layout, steps in zip(runs, outcome.layouts, outcome.last_steps, strict=True)
        ],
        "steps": outcome.steps,
        "identical": outcome.identical and not mismatch,
        "undecided_from": outcome.undecided_from,
        "worst_share_of_bound": outcome.worst_share,
        "resolution": [_rounded(outcome.resolution.get(step)) for step in outcome.steps],
        "notes": list(_notes(runs, outcome)),
        "errors": {
            kind: {module: [_rounded(errors.get(step)) for step in outcome.steps] for module, errors in modules.items()}
            for kind, modules in outcome.errors.items()
        },
    }


def refusal(reason: str) -> dict[str, Any]:
    return _about(NOT_RUN, f"No verdict: {reason}.")


def _about(verdict: str, headline: str) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "kind": "compare",
        "verdict": verdict,
        "headline": headline,
        "mismatch": None,
        "versions": versions(),
    }


def _headline(outcome: Outcome) -> str:
    if mismatch := outcome.mismatch:
        cause = "" if outcome.cause == findings.MODULE else f" Cause: {outcome.cause}."
        return f"The runs PART at {replace(mismatch, module=mismatch.module or '(the model itself)').place}.{cause}"
    last = outcome.steps[-1] if outcome.undecided_from is None else outcome.undecided_from - 1
    steps = "step 1" if last == 1 else f"steps 1 to {last}"
    rest = "" if outcome.undecided_from is None else f" From step {outcome.undecided_from} on, there is no telling."
    return f"The runs {'are identical' if outcome.identical else 'agree within rounding'} in {steps}.{rest}"


def _notes(runs: Sequence[Recording], outcome: Outcome) -> Iterator[str]:
    if outcome.undecided_from is not None:
        yield f"From step {outcome.undecided_from} on, only data and NaNs were compared: {outcome.undecided_because}."
    coarse = [(step, share) for step, share in outcome.resolution.items() if share > _SOUGHT]
    if coarse and not outcome.mismatch:
        yield (
            f"From step {coarse[0][0]} on, an error of {findings.percent(_SOUGHT)} could hide in the drift; "
            f"at step {coarse[-1][0]}, one of {findings.percent(coarse[-1][1])}."
        )
    for name, run, last in zip(_NAMES, runs, outcome.last_steps, strict=True):
        if last > outcome.steps[-1]:
            yield f"Only {name} goes on to step {last}."
        if not run.finished:
            yield f"{name} was cut short after step {last}, or is still running."
    if not outcome.by_rank:
        yield "The layouts or microbatches differ, so whole tensors were compared, whatever the order of the samples."
    if outcome.modules == {""} and all(len(run.headers[0].modules) > 1 for run in runs):
        yield "Only the model's own outputs were compared: its modules are compiled, or named differently."
    # Masks and caches come and go with the implementation.
    if main := sorted(point for point in outcome.left_out if point.tensor == OUTPUT or point.phase == Phase.WEIGHTS):
        yield (
            f"{len(main):,} outputs or weights were left out, such as the {main[0].tensor} of "
            f"{main[0].module or 'the model'}: at some step only one run had them, or had them in that shape."
        )


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.3g}")
