"""Splits fp32 masters into bf16 weights and residuals, and merges them again."""

from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.backends import masters as kernels
from mindspeed_npu.backends.masters import CARRIES_PER_WORD
from mindspeed_npu.backends.masters.joining import zeros_of
from mindspeed_npu.master_weights.checks import require_tensor
from mindspeed_npu.master_weights.pieces import ceil_div, pieces


class SplitMaster(NamedTuple):
    """Flat views of the three parts of a run of masters, in the order that the kernels take them."""

    weight: Tensor
    low: Tensor
    carries: Tensor

    @classmethod
    def over(cls, weight: Tensor, residual: Tensor) -> "SplitMaster":
        """Views of a contiguous weight and its residual."""
        return cls(weight.detach().view(-1), residual[: weight.numel()], residual[weight.numel() :])

    def part(self, span: slice) -> "SplitMaster":
        """The elements in `span`, which starts on a whole word of carries."""
        assert span.start % CARRIES_PER_WORD == 0
        words = slice(span.start // CARRIES_PER_WORD, ceil_div(span.stop, CARRIES_PER_WORD))
        return SplitMaster(self.weight[span], self.low[span], self.carries[words])

    def read(self, *, whole: bool = False) -> Tensor:
        """`whole` says that it is a piece already."""
        master = torch.empty_like(self.weight, dtype=torch.float32)
        for span in [slice(0, len(master))] if whole else pieces(len(master)):
            kernels.merge(*self.part(span), master[span])
        return master

    def write(self, master: Tensor, *, whole: bool = False) -> None:
        """Stores an fp32 tensor of any shape, strides and device."""
        master = flat(master)
        for span in [slice(0, len(master))] if whole else pieces(len(master)):
            kernels.split(master[span].to(self.weight.device), *self.part(span))


def flat(tensor: Tensor) -> Tensor:
    """One axis of stride 1, copied only if it must be. torch calls a single element contiguous whatever its stride."""
    return tensor.detach().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))


def residual_size(count: int) -> int:
    return count + ceil_div(count, CARRIES_PER_WORD)


def zero_residual(weight: Tensor) -> Tensor:
    """The residual of a master that equals its weight."""
    return zeros_of(torch.int16, residual_size(weight.numel()), weight.device)


@eager
def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """Splits an fp32 tensor into a bf16 weight of the same shape and an opaque residual of 17 bits an element.

    The weight is `master.bfloat16()`, ties to even included; a NaN gives a NaN. Neither result tracks gradients.
    """
    require_tensor("master", master, torch.float32)
    weight = torch.empty(master.shape, dtype=torch.bfloat16, device=master.device)
    residual = torch.empty(residual_size(master.numel()), dtype=torch.int16, device=master.device)
    SplitMaster.over(weight, residual).write(master)
    return weight, residual


@eager
def merge_master(weight: Tensor, residual: Tensor) -> Tensor:
    """Undoes `split_master` for every bit pattern, NaN payloads included.

    If `weight` has been overwritten since, the result still rounds to it.
    """
    require_tensor("weight", weight, torch.bfloat16)
    require_tensor("residual", residual, torch.int16)
    if residual.shape != (residual_size(weight.numel()),):
        raise ValueError(f"residual has shape {tuple(residual.shape)}: it was not split from {weight.numel()} elements")
    if residual.device != weight.device:
        raise ValueError(f"residual must be on the weight's device, {weight.device}, not on {residual.device}")
    return SplitMaster.over(flat(weight), flat(residual)).read().view(weight.shape)
