"""What each probe showed under each set of flags, in a file that the worker, its ranks and the report share."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

SCRATCH_VARIABLE = "MINDSPEED_VERIFY_SCRATCH"


@dataclass(frozen=True)
class Trial:
    contract: str
    probe: str
    # Each with its value, as "--normalization RMSNorm".
    flags: Sequence[str]
    # Probes whose failure makes this one fail too.
    rests_on: Sequence[str] = ()
    # The rest is set if it failed.
    title: str = ""
    expected: str = ""
    got: str = ""
    place: str | None = None
    reproducer: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.title)


def scratch() -> Path:
    return Path(os.environ[SCRATCH_VARIABLE])


def record(trial: Trial) -> None:
    with (scratch() / "trials").open("a") as file:
        file.write(json.dumps(asdict(trial)) + "\n")


def recorded() -> list[Trial]:
    path = scratch() / "trials"
    return [Trial(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def predicting_failure(trials: Sequence[Trial], probes: Sequence[str], flags: Sequence[str]) -> Trial | None:
    """The simplest failure of these probes whose cause is among `flags`, and which more of them did not cure.

    Its cause is what it has beyond the most flags that passed.
    """

    def predicts(failed: Trial) -> bool:
        passed = [set(trial.flags) for trial in trials if trial.probe == failed.probe and not trial.failed]
        own = set(failed.flags)
        cause = min([own, *(own - each for each in passed if each < own)], key=len)
        return cause <= set(flags) and not any(cause <= each <= set(flags) for each in passed)

    candidates = [trial for trial in trials if trial.failed and trial.probe in probes and predicts(trial)]
    return min(candidates, key=lambda trial: (probes.index(trial.probe), len(trial.flags)), default=None)
