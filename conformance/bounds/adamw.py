"""AdamW in fp32. A kernel may hold its settings in fp32, and so derive 1 - beta from a rounded beta."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.bounds import Bounded
from conformance.tolerances import WORKING_DTYPE


def _average(old: Bounded, new: Bounded, beta: Bounded) -> Bounded:
    """The moving average, as a weighted sum or as torch's interpolation."""
    weighted, interpolated = beta * old + (1 - beta) * new, old + (1 - beta) * (new - old)
    return Bounded(weighted.value, torch.maximum(weighted.error, interpolated.error))


def _correction(beta: Bounded, step: int | Tensor) -> Bounded:
    power = Bounded(beta.value**step, beta.magnitude**step - beta.value**step)
    return 1 - power.rounded(WORKING_DTYPE, 2)


def adamw(
    master: Bounded, moments: Sequence[Bounded], grad: Bounded, step: int | Tensor, settings: Mapping[str, Any]
) -> tuple[Bounded, tuple[Bounded, ...]]:
    """The master and the moments after step number `step`, which starts at 1.

    A third moment is AMSGrad's maximum. The step and each setting are one number, or one for each element.
    """
    beta1, beta2 = map(Bounded.constant, settings["betas"])
    lr, eps, weight_decay = (Bounded.constant(settings[name]) for name in ("lr", "eps", "weight_decay"))
    first, second = _average(moments[0], grad, beta1), _average(moments[1], grad * grad, beta2)
    peaks = [Bounded(old.value.maximum(second.value), old.error.maximum(second.error)) for old in moments[2:]]
    denominator = ((peaks[0] if peaks else second) / _correction(beta2, step)).sqrt() + eps
    update = lr * (first / _correction(beta1, step)) / denominator
    return master * (1 - lr * weight_decay) - update, (first, second, *peaks)
