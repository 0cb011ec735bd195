"""One way in which a launch parts from stock Megatron."""

from dataclasses import dataclass

from conformance.job.against.processes import Crash


@dataclass(frozen=True)
class Symptom:
    # The same wherever one cause shows again.
    cause: str
    title: str
    expected: str
    got: str
    rank: int | None = None
    module: str | None = None
    tensor: str | None = None
    # Whether only stock's replay of the batch shows it.
    is_of_pass: bool = False
    crash: Crash | None = None
    # The judge fills these in. Step 0 is before the first.
    event: str = ""
    step: int = 0
