"""The places in a step at which a tensor can be looked at."""

from enum import IntEnum
from typing import NamedTuple

INPUT, OUTPUT = "input", "output"
OUTPUT_GRADIENT, INPUT_GRADIENT = "gradient of the output", "gradient of the input"
ALL = frozenset({INPUT, OUTPUT, OUTPUT_GRADIENT, INPUT_GRADIENT})


class Phase(IntEnum):
    DATA = 0
    WEIGHTS = 1
    FORWARD = 2
    BACKWARD = 3
    GRADIENTS = 4
    UPDATE = 5


class Point(NamedTuple):
    phase: Phase
    module: str
    # Such as "output", "output[1]", "output.logits", "input attention_mask", "weight" or "gradient of weight".
    tensor: str
    # How often the module has run before in the same microbatch.
    call: int = 0

    @property
    def kind(self) -> str | None:
        """One of `ALL`, or None for a parameter's point."""
        if self.phase in (Phase.DATA, Phase.FORWARD):
            return OUTPUT if self.tensor.startswith(OUTPUT) else INPUT
        if self.phase == Phase.BACKWARD:
            return OUTPUT_GRADIENT if self.tensor.startswith(OUTPUT_GRADIENT) else INPUT_GRADIENT
        return None
