"""What a rank keeps of one step."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from conformance.locate import Point

Prints = NDArray[np.float32]
Float = TypeVar("Float", np.float32, np.float64)

PROJECTIONS, BUCKETS = 4, 128
# The sizes that a fingerprint can be stored at: projections and buckets. Each follows from the
# one before by adding halves, so runs that stored different sizes are compared at the smaller, to the bit.
SIZES = ((4, 128), (4, 64), (4, 32), (2, 32), (2, 16), (2, 8), (2, 4), (1, 4))
# The halves of a fingerprint.
OWN, WHOLE = 0, 1
# Calls without gradients before any training, such calls between steps, and a step itself.
KINDS = INFERENCE, EVALUATION, TRAINING = "inference", "evaluation", "training"
GRADIENT, UPDATED = "gradient of ", "updated "
UNSEEN = "the model did not run, or ran as code that was compiled earlier. Give `record` what `torch.compile` returned"


class Place(NamedTuple):
    point: Point
    stage: int
    dtype: str
    # Whether it requires a gradient.
    tracked: bool
    columns: int
    # Of the whole tensor, with 0 for the samples. None if it is unknown where this rank's part lies.
    shape: tuple[int, ...] | None
    # As in `Placement`.
    piece: str
    partial: bool
    scale: float


class Entry(NamedTuple):
    place: Place
    # Its fingerprint's index.
    print: int
    # Both over all microbatches.
    elements: int
    samples: int
    # A checksum of the generator's states, if random numbers were drawn just before, or else 0.
    random: int


@dataclass
class Frame:
    step: int
    kind: str
    # Runs with equal layouts and microbatches are compared rank by rank.
    layout: str
    microbatches: int
    # The coarser formats that products of fp32 tensors may have gone through: "tf32", and autocast's dtype.
    arithmetic: list[str]
    # Whether a loss scaler was at work.
    scaled: bool
    # Its class, or nothing.
    optimizer: str
    entries: list[Entry]
    # [fingerprints, 2, projections + 1, buckets]
    prints: Prints

    @property
    def key(self) -> tuple[bool, int, bool]:
        """Less is earlier."""
        return self.kind != INFERENCE, self.step, self.kind == TRAINING


def size_of(prints: NDArray[Float]) -> int:
    """An index of `SIZES`."""
    return SIZES.index((prints.shape[-2] - 1, prints.shape[-1]))


def shrunk(prints: NDArray[Float], size: int) -> NDArray[Float]:
    with np.errstate(all="ignore"):
        for projections, buckets in SIZES[size_of(prints) + 1 : size + 1]:
            if buckets < prints.shape[-1]:
                prints = prints[..., :buckets] + prints[..., buckets:]
            else:
                halves = prints[..., :projections, :] + prints[..., projections:-1, :]
                prints = np.concatenate([halves, prints[..., -1:, :]], -2)
    return prints
