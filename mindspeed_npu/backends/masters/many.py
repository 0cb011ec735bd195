"""AdamW on many split masters at once. Without a kernel that takes a list, they are joined for one that does not."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.backends.dispatch import Kernel
from mindspeed_npu.backends.masters import portable
from mindspeed_npu.backends.masters.joining import joined, joined_masters
from mindspeed_npu.backends.masters.portable import AdamWStep

adamw = Kernel(portable.adamw)


class Run(NamedTuple):
    """The operands of `portable.adamw`."""

    weight: Tensor
    low: Tensor
    carries: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Update(NamedTuple):
    """Runs that share no memory, on one device and with one dtype of gradient, which is first multiplied in place.

    The multiplier is `scale`, unless there are `factors`: those of `portable.guarded_adamw`.
    """

    runs: Sequence[Run]
    step: AdamWStep
    scale: float = 1.0
    factors: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.runs[0].weight.device


def adamw_many(update: Update, adamw: Callable[..., None] = adamw) -> None:
    """Its temporaries are as large as all the runs together."""
    grads, firsts, seconds = zip(*(run[3:] for run in update.runs), strict=True)
    with (
        joined_masters([run[:3] for run in update.runs]) as parts,
        joined(grads, changed=update.scale != 1 or update.factors is not None) as grad,
        joined(firsts) as exp_avg,
        joined(seconds) as exp_avg_sq,
    ):
        if update.factors is not None:
            portable.merge(*parts, master := torch.empty_like(exp_avg))
            portable.guarded_adamw(master, grad, exp_avg, exp_avg_sq, update.step, update.factors)
            portable.split(master, *parts)
        else:
            adamw(
                *parts,
                (grad if update.scale == 1 else grad.mul_(update.scale)).float(),
                exp_avg,
                exp_avg_sq,
                update.step,
            )
