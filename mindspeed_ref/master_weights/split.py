"""An fp32 master is its bf16 weight, its own low 16 bits, and one bit that says whether rounding carried."""

import torch
from torch import Tensor

from mindspeed_ref.master_weights.checks import check_merge, check_split


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `master.bfloat16()` and an opaque residual. A NaN master gives a NaN weight."""
    check_split(master)
    bits = master.detach().flatten().view(torch.int32).long()
    high, low = bits >> 16, bits & 0xFFFF
    past_half = (low > 0x8000) | ((low == 0x8000) & (high % 2 == 1))
    # A NaN is cut short, unless that would leave an infinity.
    carry = torch.where(master.flatten().isnan(), high & 0x7F == 0, past_half).long()
    weight = (high + carry).short().view(torch.bfloat16).view(master.shape)

    carry = torch.nn.functional.pad(carry, (0, -len(carry) % 16)).view(-1, 16)
    carries = (carry << torch.arange(16, device=master.device)).sum(1)
    return weight, torch.cat([low, carries]).short()


def merge_master(weight: Tensor, residual: Tensor) -> Tensor:
    """Undoes `split_master`, bit for bit. The result rounds to `weight` even if that has been overwritten since."""
    check_merge(weight, residual)
    count = weight.numel()
    low, carries = residual[:count].long() & 0xFFFF, residual[count:].long()
    carry = (carries[:, None] >> torch.arange(16, device=weight.device)).flatten()[:count] & 1
    high = weight.detach().flatten().view(torch.int16).long() - carry
    master = ((high << 16) | low).int().view(torch.float32).view(weight.shape)
    return following(weight.detach(), master)


def following(weight: Tensor, master: Tensor) -> Tensor:
    """`master` where it rounds to `weight`, and `weight` elsewhere."""
    rounded, _ = split_master(master)
    return torch.where(rounded.view(torch.int16) == weight.view(torch.int16), master, weight.float())
