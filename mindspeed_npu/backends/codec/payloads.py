"""What the encoders return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

MAX_LEVELS = 8
MAX_WIDTH = 7
CORRUPT_SEGMENT = "compressed holds a corrupt segment"


@dataclass(frozen=True, eq=False)
class Segments:
    """The directory and the segments of our format. The sizes add up to `data`, and none is 0 or above its count."""

    block: int
    sizes: NDArray[np.uint32]  # [blocks, planes], on the host
    data: Tensor  # uint8, on the host


class OpaquePayload(ABC):
    """Buffers that only the codec which filled them can read, whichever backend is in force by then."""

    host_nbytes = 0
    # Whether asking for `device_nbytes` might wait for the device.
    is_draft = False

    @property
    @abstractmethod
    def device_nbytes(self) -> int: ...

    def when_sized(self, listener: Callable[[int], None]) -> None:
        """Tells `device_nbytes` as soon as that needs no wait for the device."""
        listener(self.device_nbytes)

    @abstractmethod
    def decode(self, out: Tensor) -> None:
        """Writes the values into `out`, which is flat and contiguous."""
