"""What the encoders return."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

MAX_LEVELS = 8
MAX_WIDTH = 7
CORRUPT_SEGMENT = "compressed holds a corrupt segment"

# The width of each level of one segment, and how many symbols escape from it. Empty unless the segment is coded.
Outline = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Segments:
    """The directory and the segments of our format. The sizes add up to `data`, and none is 0 or above its count."""

    block: int
    sizes: NDArray[np.uint32]  # [blocks, planes], on the host
    data: Tensor  # uint8, on the values' device
    # What a decoder would otherwise have to wait for the device to learn. Never taken from a file.
    outlines: tuple[Outline, ...] | None = None


class VendorPayload(ABC):
    """Buffers that only the codec which filled them can read, whichever backend is in force by then."""

    device_nbytes: int
    host_nbytes: int

    @abstractmethod
    def decode(self, out: Tensor) -> None:
        """Writes the values into `out`, which is flat and contiguous."""
