"""Dropout, whose mask on an NPU holds one bit for each element."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from conformance.emulator.dispatch.registry import models


def _apply(x: Tensor, kept: Tensor, scale: float) -> Tensor:
    return x.float() * kept * scale


def _scale(p: float) -> float:
    return 0.0 if p == 1 else 1 / (1 - p)


def _kept(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    bits = np.unpackbits(mask.reshape(-1).numpy(), count=like.numel(), bitorder="little")
    return torch.from_numpy(bits).view(like.shape)


@models("_npu_dropout", "native_dropout")
def dropout(x: Tensor, p: float, train: bool | None = True) -> tuple[Tensor, Callable[[Tensor], None]]:
    p = 0.0 if train is False else p
    kept = torch.rand(x.shape, dtype=torch.float32) >= p

    def fill_mask(mask: Tensor) -> None:
        if mask.shape == x.shape and mask.dtype == torch.bool:
            mask.copy_(kept)
        else:
            bits = torch.from_numpy(np.packbits(kept.numpy(), bitorder="little"))
            mask.zero_().view(-1)[: len(bits)] = bits

    return _apply(x, kept, _scale(p)), fill_mask


@models("npu_dropout_backward")
def dropout_backward(grad: Tensor, mask: Tensor, p: float) -> Tensor:
    return _apply(grad, _kept(mask, grad), _scale(p))


@models("native_dropout_backward")
def native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return _apply(grad, _kept(mask, grad), scale)
