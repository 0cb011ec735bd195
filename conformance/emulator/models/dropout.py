"""Dropout, whose mask on an NPU holds one bit for each element."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from conformance.emulator.dispatch.operators import host_seed
from conformance.emulator.dispatch.registry import models


def _apply(x: Tensor, kept: Tensor, scale: float) -> Tensor:
    return x.float() * kept * scale


def _scale(p: float) -> float:
    return 0.0 if p == 1 else 1 / (1 - p)


def bits_of(mask: Tensor, count: int) -> Tensor:
    return torch.from_numpy(np.unpackbits(mask.reshape(-1).numpy(), count=count, bitorder="little"))


def _kept(mask: Tensor, like: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else bits_of(mask, like.numel()).view(like.shape)


def _as_mask(kept: Tensor) -> Callable[[Tensor], None]:
    def fill(mask: Tensor) -> None:
        if mask.shape == kept.shape and mask.dtype == torch.bool:
            mask.copy_(kept)
        else:
            bits = torch.from_numpy(np.packbits(kept.numpy(), bitorder="little"))
            mask.zero_().view(-1)[: len(bits)] = bits

    return fill


@models("_npu_dropout", "native_dropout")
def dropout(x: Tensor, p: float, train: bool | None = True) -> tuple[Tensor, Callable[[Tensor], None]]:
    p = 0.0 if train is False else p
    # Dropout in place is torch's own, and draws with this. From one seed, the NPU gives both the same mask.
    kept = torch.empty(x.shape, dtype=torch.bool).bernoulli_(1 - p)
    return _apply(x, kept, _scale(p)), _as_mask(kept)


@models("_npu_dropout_gen_mask")
def attention_mask(
    like: Tensor, size: Sequence[int], p: float, seed: int, offset: int, **_: bool | None
) -> Callable[[Tensor], None]:
    """The mask that fused attention draws at this seed and offset."""
    generator = torch.Generator().manual_seed(host_seed(seed, offset))
    return _as_mask(torch.rand(size, dtype=torch.float32, generator=generator) < 1 - p)


@models("npu_dropout_backward")
def dropout_backward(grad: Tensor, mask: Tensor, p: float) -> Tensor:
    return _apply(grad, _kept(mask, grad), _scale(p))


@models("native_dropout_backward")
def native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return _apply(grad, _kept(mask, grad), scale)
