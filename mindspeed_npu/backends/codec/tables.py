"""Symbol statistics, and the levels that suit them."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_npu.backends.codec.payloads import MAX_LEVELS, MAX_WIDTH

T = TypeVar("T")
# One alphabet a level, of 2**width - 1 symbols. A plane with no levels is stored raw.
Levels = tuple[bytes, ...]

_SAMPLE_SIZE = 16384
# Levels take time. A code is charged this many bits for each that it passes, and a plane this many for having any.
_LEVEL_TOLL = 0.06
_CODING_TOLL = 0.4
_TOLERATED_LOSS = 0.02


class SymbolTable:
    """What the codec has learnt of one source of tensors. It is fitted at first use, and kept until `refresh()`.

    A stale table costs size, never correctness, and what was compressed with a table outlives any refresh.
    """

    def __init__(self) -> None:
        self._fitted: dict[object, Any] = {}
        self._first_share: float | None = None

    def refresh(self) -> None:
        """Has the next tensor that is compressed fit the table anew."""
        self._fitted, self._first_share = {}, None

    def has_worsened(self, share: float) -> bool:
        """Whether a tensor kept a clearly larger share of its bytes than the first one since the last refresh."""
        if self._first_share is None:
            self._first_share = share
        return share > self._first_share + _TOLERATED_LOSS

    def fitted(self, fit: Callable[[Tensor], T], values: Tensor) -> T:
        """For backends: `fit(values)`, or what it gave for this dtype and device since the last refresh."""
        fitted, key = self._fitted, (fit, values.dtype, values.device)
        if key not in fitted:
            fitted[key] = fit(values)
        return cast(T, fitted[key])


def to_planes(values: Tensor) -> list[Tensor]:
    """Splits flat, contiguous values into the format's planes. It multiplies, as Ascend's vector cores have no `<<`."""
    *rest, low, high = values.view(torch.uint8).view(-1, values.itemsize).unbind(1)
    return [high * 2 + (low >> 7), high & 0x80 | low & 0x7F, *reversed(rest)]


def spread_sample(values: Tensor, size: int) -> Tensor:
    """Evenly spaced values: all of them, or at least `size`. The spacing falls in step with no axis of the tensor."""
    step = max(1, len(values) // size)
    while math.gcd(step, len(values)) > 1:
        step -= 1
    return values.view(torch.int16 if values.itemsize == 2 else torch.int32)[::step].contiguous().view(values.dtype)


def fit_levels(values: Tensor) -> list[Levels]:
    """Returns each plane's levels, from a sample that is read back to the host."""
    sample = spread_sample(values, _SAMPLE_SIZE).cpu()
    return [_cheapest_levels(torch.bincount(plane, minlength=256).numpy()) for plane in to_planes(sample)]


def _cheapest_levels(counts: NDArray[np.intp]) -> Levels:
    ranked = np.argsort(-counts, kind="stable").astype(np.uint8)
    seen = counts[ranked[: np.count_nonzero(counts)]]
    total = int(seen.sum())
    if -(seen * np.log2(seen / total)).sum() >= (8 - _CODING_TOLL) * total:
        return ()  # not even an ideal code would pay

    # best[k] is the cost in bits, and the widths, of the cheapest way to store the symbols of rank k and above.
    best: dict[int, tuple[float, tuple[int, ...]]] = {}
    reaching = 0
    for rank in reversed(range(len(seen))):
        reaching += int(seen[rank])
        choices: list[tuple[float, tuple[int, ...]]] = [(8 * reaching, ())]
        for width in range(1, MAX_WIDTH + 1):
            later_bits, later_widths = best.get(rank + 2**width - 1, (0, ()))
            if rank + 2**width - 1 <= 256 and len(later_widths) < MAX_LEVELS:
                alphabet_and_filling = 8 * 2**width + 32 * width
                bits = (width + _LEVEL_TOLL) * reaching + alphabet_and_filling + later_bits
                choices.append((bits, (width, *later_widths)))
        best[rank] = min(choices)

    bits, widths = best[0]
    if bits >= (8 - _CODING_TOLL) * total:
        return ()
    ends = np.cumsum([2**width - 1 for width in widths])
    return tuple(alphabet.tobytes() for alphabet in np.split(ranked, ends)[:-1])
