"""A tensor at which two runs part, and the words for it."""

import math
from typing import NamedTuple

from conformance.locate import Point
from conformance.recording import allowances
from conformance.recording.readings import Reading

DATA, INITIAL_WEIGHTS, DROPOUT, MODULE, LOSS, OPTIMIZER = (
    "data",
    "initial weights",
    "dropout",
    "module",
    "loss",
    "optimizer",
)
GRADIENT_SCALE = "gradient scale"
_MEANING = {
    GRADIENT_SCALE: "No one module does that: look at clipping, and at averaging over ranks and microbatches.",
    DATA: "The runs were given different data.",
    INITIAL_WEIGHTS: "The runs began from different initial weights.",
    DROPOUT: "The runs drew different dropout masks or other random numbers: turn dropout off to look past this.",
    MODULE: "This module computes something else: what it was given does not explain the difference.",
    LOSS: "The outputs agree, so the loss differs, or the data that it takes as labels.",
    OPTIMIZER: "The gradients do not explain it: look at the optimizer, its settings, and what else writes weights.",
}


class Finding(NamedTuple):
    point: Point
    rank: int
    # Of the allowance.
    share: float
    cause: str
    observation: str

    @property
    def message(self) -> str:
        return f"{self.observation} {_MEANING[self.cause]}"


def judged(reading: Reading, allowed: allowances.Allowance, cause: str = MODULE) -> Finding:
    """It has a rank and words only if its share is above 1."""
    point = reading.pair.point
    if reading.finite[0] != reading.finite[1]:
        return Finding(point, reading.pair.rank(), math.inf, cause, f"Only {'AB'[reading.finite[0]]} has a NaN or Inf.")
    shares = allowances.shares(reading, allowed)
    if shares.worst <= 1:
        return Finding(point, 0, shares.worst, cause, "")
    if not all(reading.norms):
        observation = f"It is 0 in {'AB'[bool(reading.norms[0])]} alone."
    elif shares.error <= 1 or (shares.scale > 1 and allowances.is_scaled(reading)):
        observation = f"B is {math.exp(reading.scale):.6g} times A, and {within(shares.allowed_scale)}."
    else:
        observation = f"They differ by {percent(reading.error)}, and {within(shares.allowed_error)}."
    return Finding(point, reading.pair.rank(), shares.worst, cause, observation)


def within(allowed: float) -> str:
    return f"rounding explains {percent(allowed)}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
