"""Symbol statistics, and how long they are kept."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

T = TypeVar("T")

_TOLERATED_LOSS = 0.02


class SymbolTable:
    """What the codec has learnt of one source of tensors. It is fitted at first use, and kept until `refresh()`.

    A stale table costs size, never correctness, and what was compressed with a table outlives any refresh.
    """

    def __init__(self) -> None:
        self._fitted: dict[object, Any] = {}
        self._first_share: float | None = None

    @property
    def is_fitted(self) -> bool:
        """False also after a codec that needs no statistics."""
        return bool(self._fitted)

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


def spread_sample(values: Tensor, size: int) -> Tensor:
    """Evenly spaced values: all of them, or at least `size`. The spacing falls in step with no axis of the tensor."""
    step = max(1, len(values) // size)
    while math.gcd(step, len(values)) > 1:
        step -= 1
    return values.view(torch.int16 if values.itemsize == 2 else torch.int32)[::step].contiguous().view(values.dtype)
