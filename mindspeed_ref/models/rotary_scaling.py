"""The frequencies of rotary positions, in radians a token, one for each pair of channels."""

import math

import torch
from torch import Tensor


def frequencies(width: int, base: float) -> Tensor:
    """For `width` rotated channels, in fp64."""
    return 1 / base ** (torch.arange(0, width, 2, dtype=torch.float64) / width)


def yarn(width: int, base: float, factor: float, length: float, beta_fast: float = 32, beta_slow: float = 1) -> Tensor:
    """Slows by `factor` the pairs that turn under `beta_slow` times in `length` tokens, and none over `beta_fast`."""

    def pair_that_turns(times: float) -> float:
        return width * math.log(length / (2 * math.pi * times)) / (2 * math.log(base))

    low = max(math.floor(pair_that_turns(beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(beta_slow)), width - 1)
    plain = frequencies(width, base)
    slowed = ((torch.arange(len(plain), dtype=torch.float64) - low) / (0.001 if high == low else high - low)).clamp(
        0, 1
    )
    return slowed * plain / factor + (1 - slowed) * plain


def yarn_magnitude(factor: float, mscale: float) -> float:
    """Cosines and sines grow by this for `mscale`, over this for `mscale_all_dim`.

    The scores of latent attention also grow by its square for `mscale_all_dim`.
    """
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def llama3(width: int, base: float, factor: float, length: float, low: float, high: float) -> Tensor:
    """Slows by `factor` the pairs that turn under `low` times in `length` tokens, and none over `high`."""
    plain = frequencies(width, base)
    turns = length * plain / (2 * math.pi)
    kept = (turns - low) / (high - low)
    between = kept * plain + (1 - kept) * plain / factor
    return torch.where(turns > high, plain, torch.where(turns < low, plain / factor, between))
