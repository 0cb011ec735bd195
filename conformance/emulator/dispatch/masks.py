"""Indexing by masks, for which torch_npu launches a search of its own and takes sizes from the result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.dispatch.operators import host_only

_MASKS = (torch.bool, torch.uint8)
_FILLED = {torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.int32, torch.int64, torch.bool}


def _only_fills(tensor: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> bool:
    """Whether torch_npu makes a `masked_fill_` of this write, and so searches nothing."""
    given = [each for each in indices if each is not None]
    one_mask = len(given) == 1 and given[0].dtype in _MASKS and given[0].device == tensor.device
    return one_mask and not accumulate and values.numel() == 1 and {tensor.dtype, values.dtype} <= _FILLED


def without_masks(index: Callable[..., Any]) -> Callable[..., Any]:
    """Turns masks into positions where the real kernel would: its own search bypasses the models."""

    def kernel(keys: Any, tensor: Tensor, indices: list[Tensor | None], /, *args: Any, **kwargs: Any) -> Any:
        if args and _only_fills(tensor, indices, *args[:2]):
            return index(keys, tensor, indices, *args, **kwargs)
        positions: list[Tensor | None] = []
        for each in indices:
            if each is None or each.dtype not in _MASKS:
                positions.append(each)
                continue
            if each.shape != tensor.shape[len(positions) :][: each.dim()]:
                raise IndexError(f"A mask of shape {list(each.shape)} does not match a tensor of {list(tensor.shape)}.")
            with host_only():
                positions += each.nonzero().unbind(1)
        return index(keys, tensor, positions, *args, **kwargs)

    return kernel
