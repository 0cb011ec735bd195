"""A symptom as a user could report it upstream."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from conformance.against.finding import Finding
from conformance.job.against import words
from conformance.job.against.launches import EVALUATION, RELOAD, SAVE, SKIP, START, TRAINING
from conformance.job.against.reading import PROGRAM, Reading
from conformance.job.against.trials import Case
from conformance.locate import Difference

_WHEN = {
    TRAINING: "In training",
    SAVE: "In or after a save",
    EVALUATION: "In or after an evaluation",
    RELOAD: "After weights are reloaded",
    SKIP: "After a skipped step",
}
_BY_HAND = {
    SKIP: "before optimizer.step() of step {step}, set one element of each main_grad to inf",
    RELOAD: "after step {step}, copy other weights into the model and call optimizer.reload_model_params()",
}


def title_of(case: Case) -> str:
    if case.symptom.crash and case.symptom.event == START and not case.launch.source:
        return "The job cannot start"
    return f"{_WHEN.get(case.phase, f'On a {case.phase}')}, {case.symptom.title}"


def difference_of(case: Case) -> Difference:
    symptom = case.symptom
    message = f"{title_of(case)}. Expected {symptom.expected}. Got: {symptom.got}"
    return Difference(message, symptom.step, symptom.rank, symptom.module, symptom.tensor)


def finding_of(cases: Sequence[Case], flag: str | None, reading: Reading, command: Sequence[str]) -> Finding:
    """`cases` have one cause, and `flag` avoids the first. `command` is this check's, up to the job's own words."""
    case, symptom = cases[0], cases[0].symptom
    shown = [flag] if flag else words.features(case.line, reading.passed)
    flags = [word for each in shown for word in (each, *reading.passed[each])]
    flags += ["--loss-scale", str(case.launch.loss_scale(case.job))] if case.phase == SKIP else []
    flags += ["--finetune"] if case.launch.weights_only else []
    doubt = f" We do not know {flag}: if it is meant to change values, this is no fault." * (flag in reading.unknown)
    return Finding(
        title_of(case),
        case.phase,
        shlex.join(flags),
        symptom.expected,
        symptom.got + ("" if symptom.crash else doubt and f".{doubt}"),
        _reproducer(case, reading, command),
        flag and f"drop {' '.join(each for each in case.line if each not in words.without(case.line, [flag]))}",
        ", ".join(filter(None, [difference_of(case).place, symptom.crash.line if symptom.crash else None])),
        tuple(dict.fromkeys(each.phase for each in cases)),
    )


def _reproducer(case: Case, reading: Reading, command: Sequence[str]) -> str:
    job, launch, checkpoint = case.job, case.launch, Path("ckpt")
    run, by_hand = f'# torchrun --nproc-per-node {job.world_size} {PROGRAM} "$@"', []
    if launch.source:
        dropped = words.storing_state(case.line, reading.passed) if launch.source.is_plain else []
        saving = shlex.join(launch.source.words(job, checkpoint, None))
        note = f", without {' '.join(dropped)}" if dropped else ""
        by_hand.append(f"{run} {saving} --exit-interval {launch.source.last_step}{note}")
    by_hand.append(f"{run} {shlex.join(launch.words(job, checkpoint, checkpoint if launch.source else None))}")
    if case.phase in _BY_HAND:
        by_hand.append(f"# and {_BY_HAND[case.phase].format(step=launch.step_of(case.phase))}")
    again = shlex.join([*command, "--world-size", str(job.world_size), "--"]) + ' "$@"'
    return "\n".join([f"set -- {shlex.join(words.words_of(case.line))}", again, "# Or by hand:", *by_hand])
