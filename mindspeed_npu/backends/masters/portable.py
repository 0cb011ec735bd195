"""Split, merge and AdamW in torch operators.

Every tensor is flat and contiguous, with n > 0:

    master   fp32  [n]
    weight   bf16  [n]             the master's high half, plus one where rounding to nearest even carries
    low      int16 [n]             the master's low half
    carries  int16 [ceil(n / 16)]  bit i % 16 of word i // 16 is set where element i carried

Atlas A2 and A3 run shifts and 8-bit masks on their scalar cores, so halves are reached through int16 views and bits
through 16- and 32-bit masks. Rounding is done in integers: no device's treatment of subnormals can lose a bit.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

CARRIES_PER_WORD = 16


class AdamWStep(NamedTuple):
    """The settings of one update. `number` starts at 1."""

    number: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    @property
    def decay(self) -> float:
        return 1 - self.lr * self.weight_decay

    @property
    def size(self) -> float:
        return self.lr / (1 - self.beta1**self.number)

    @property
    def root_scale(self) -> float:
        return float((1 - self.beta2**self.number) ** -0.5)


@cache
def bit_values(device: torch.device) -> Tensor:
    return torch.tensor([*(2**bit for bit in range(15)), -(2**15)], dtype=torch.int16, device=device)


def _halves(master: Tensor) -> tuple[Tensor, Tensor]:
    halves = master.view(torch.int16)
    return halves[0::2], halves[1::2]


def _carry(master: Tensor) -> Tensor:
    bits = master.view(torch.int32)
    last_kept_and_low = bits & 0x1FFFF
    past_half = ((bits & 0x8000) != 0).logical_and_(last_kept_and_low != 0x8000)
    # A NaN is cut short, unless that would leave an infinity.
    return torch.where(master.isnan(), (bits & 0x7F0000) == 0, past_half)


def split(master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    """Fills `weight`, `low` and `carries`, none of which may overlap `master`."""
    low_half, high_half = _halves(master)
    carry = _carry(master).to(torch.int16)
    padded = torch.nn.functional.pad(carry, (0, -len(carry) % CARRIES_PER_WORD))
    words = (padded.view(-1, CARRIES_PER_WORD) * bit_values(master.device)).sum(1, dtype=torch.int32)
    torch.add(high_half, carry, out=weight.view(torch.int16))
    low.copy_(low_half)
    carries.copy_(words)


def merge(weight: Tensor, low: Tensor, carries: Tensor, master: Tensor) -> None:
    """Fills `master`. Where an overwritten weight cannot be the rounding of what is left, the master is that weight."""
    carry = ((carries[:, None] & bit_values(weight.device)) != 0).view(-1)[: len(weight)]
    low_half, high_half = _halves(master)
    low_half.copy_(low)
    high_half.copy_(weight.view(torch.int16) - carry.to(torch.int16))
    torch.where(_carry(master) == carry, master, weight.float(), out=master)


def adamw(
    weight: Tensor, low: Tensor, carries: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    """Updates the split master and its fp32 moments in place, in fp32. `grad` is fp32 or bf16, and is left alone."""
    master, grad = torch.empty_like(exp_avg), grad.float()
    merge(weight, low, carries, master)
    exp_avg.mul_(step.beta1).add_(grad, alpha=1 - step.beta1)
    exp_avg_sq.mul_(step.beta2).addcmul_(grad, grad, value=1 - step.beta2)
    denominator = exp_avg_sq.sqrt().mul_(step.root_scale).add_(step.eps)
    master.mul_(step.decay).addcdiv_(exp_avg, denominator, value=-step.size)
    split(master, weight, low, carries)
