"""Split, merge and AdamW in torch operators.

Every tensor is flat and contiguous, with n > 0:

    master   fp32  [n]
    weight   bf16  [n]             the master's high half, plus one where rounding to nearest even carries
    low      int16 [n]             the master's low half
    carries  int16 [ceil(n / 16)]  bit i % 16 of word i // 16 is set where element i carried

Ascend runs shifts, 8-bit masks and int16 arithmetic on its scalar cores, so halves are reached through int16 views and
worked on as int32. Rounding is done in integers: no device's treatment of subnormals can lose a bit.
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
    """As int16 would read each bit of a word, so that their sums fit one."""
    return torch.tensor([*(2**bit for bit in range(15)), -(2**15)], dtype=torch.int32, device=device)


def _halves(master: Tensor) -> tuple[Tensor, Tensor]:
    halves = master.view(torch.int16)
    return halves[0::2], halves[1::2]


def _carry(master: Tensor) -> Tensor:
    bits = master.view(torch.int32)
    # At least half, and either more or odd.
    past_half = torch.logical_and(bits & 0x8000, bits & 0x17FFF)
    # A NaN is cut short, unless that would leave an infinity.
    return torch.where(master.isnan(), (bits & 0x7F0000) == 0, past_half)


def split(master: Tensor, weight: Tensor, low: Tensor, carries: Tensor) -> None:
    """Fills `weight`, `low` and `carries`, none of which may overlap `master`."""
    low_half, high_half = _halves(master)
    carry = _carry(master).int()
    weight.view(torch.int16).copy_(carry + high_half)
    low.copy_(low_half)
    if gap := -len(carry) % CARRIES_PER_WORD:
        carry = torch.nn.functional.pad(carry, (0, gap))
    carries.copy_(carry.view(-1, CARRIES_PER_WORD).mul_(bit_values(master.device)).sum(1, dtype=torch.int32))


def merge(weight: Tensor, low: Tensor, carries: Tensor, master: Tensor) -> None:
    """Fills `master`. Where an overwritten weight cannot be the rounding of what is left, the master is that weight."""
    carry = ((carries[:, None] & bit_values(weight.device)) != 0).view(-1)[: len(weight)]
    low_half, high_half = _halves(master)
    low_half.copy_(low)
    high_half.copy_(weight.view(torch.int16))
    bits = master.view(torch.int32)
    torch.where(carry, bits - 0x10000, bits, out=bits)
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


def guarded_adamw(
    master: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep, factors: Tensor
) -> None:
    """AdamW on a whole master, with what only the device knows in the fp32 `factors`.

    They are the step's size and root scale, the multiplier of `grad`, which changes in place, and 1 to skip or else 0.
    """
    size, root_scale, multiplier, skips = factors[:, None]
    grad.copy_(scaled := grad.float() * multiplier)
    first = (exp_avg * step.beta1).add_(scaled, alpha=1 - step.beta1)
    second = (exp_avg_sq * step.beta2).addcmul_(scaled, scaled, value=1 - step.beta2)
    change = torch.div(first, second.sqrt().mul_(root_scale).add_(step.eps), out=scaled).mul_(size)
    skips = skips != 0
    for old, new in ((master, (master * step.decay).sub_(change)), (exp_avg, first), (exp_avg_sq, second)):
        torch.where(skips, old, new, out=old)
