"""GradScaler's unscaling and skipping on the device. The host never learns of a skip, so the device counts steps."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.backends.masters import AdamWStep

_MARK = "_holds_equal_step_counts"


class Scaling(NamedTuple):
    """The attributes that GradScaler gives an optimizer for one step."""

    grad_scale: Tensor | None
    found_inf: Tensor

    def skips(self, device: torch.device) -> Tensor:
        return self.found_inf.to(device).reshape(()) != 0

    def multiplier(self, device: torch.device) -> Tensor:
        """1 in a skipped step, which leaves the gradients as they are."""
        scale = torch.ones((), device=device) if self.grad_scale is None else self.grad_scale.to(device).reshape(())
        return scale.float().reciprocal().masked_fill_(self.skips(device), 1)

    def factors(self, count: Tensor, step: AdamWStep, device: torch.device) -> tuple[Tensor, Tensor]:
        """Those of `guarded_adamw` for the step after `count`, and the count that it leaves."""
        skips = self.skips(device)
        number = (torch.full((), float(count), dtype=torch.float32, device=device) if count.is_cpu else count) + 1
        # 1 - beta ** number would cancel in fp32.
        first, second = (-(number * (math.log(b) if b else -math.inf)).expm1() for b in (step.beta1, step.beta2))
        factors = first.reciprocal() * step.lr, second.rsqrt(), self.multiplier(device), skips.float()
        return torch.stack(factors), number - factors[-1]


def spread_count(count: Tensor, states: list[dict[str, Any]]) -> None:
    """Gives each state an element of its own, in one launch."""
    counts = count.expand(len(states)).clone()
    setattr(counts, _MARK, True)
    for index, state in enumerate(states):
        state["step"] = counts[index]


def is_device_count(count: Tensor) -> bool:
    """Whether it comes from `spread_count`, and nobody has written to it or to its fellows since."""
    return hasattr(count._base, _MARK) and not count._version


def count_key(count: Tensor | float) -> Hashable:
    """The same for counts that are known to be equal."""
    return ("device", id(count._base)) if isinstance(count, Tensor) and is_device_count(count) else int(count)
