"""A short trial of a device's norms against the portable ones on the host, before they are trusted with a model."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mindspeed_npu.backends.norm import portable

Run = Callable[..., Sequence[Tensor | None]]

# As a share of a result's largest value: several times what fp32 sums of these lengths lose, in any order.
_SUMS_AGREE = 2**-16
_EPS = 0.25


def first_disagreement(forward: Run, backward: Run, device: torch.device, widest_tile: int) -> str | None:
    """The first result that the kernels get wrong, of a narrow RMSNorm and of a LayerNorm that is wider than a tile."""
    generator = torch.Generator().manual_seed(0)
    for name, shape, dtype in (
        ("RMSNorm", (67, 112), torch.bfloat16),
        ("LayerNorm", (3, widest_tile + 5), torch.float32),
    ):
        is_layer = name == "LayerNorm"
        rows, grad = ((torch.randn(shape, generator=generator) + 1).to(dtype) for _ in range(2))
        weight, bias = torch.randn(2, shape[1], generator=generator).to(dtype)
        arguments = (rows, weight, bias if is_layer else None, is_layer, _EPS, is_layer)
        if not _agrees(forward, portable.forward, arguments, device):
            return name
        _, mean, rstd = portable.forward(*arguments)
        if not _agrees(backward, portable.backward, (grad, rows, weight, mean, rstd, is_layer, is_layer), device):
            return f"the gradients of {name}"
    return None


def _agrees(kernel: Run, formula: Run, arguments: Sequence[object], device: torch.device) -> bool:
    results = kernel(*(each.to(device, copy=True) if isinstance(each, Tensor) else each for each in arguments))
    for actual, expected in zip(results, formula(*arguments), strict=True):
        if actual is not None and expected is not None:
            # A sum's last bits may tip a rounding, but only a few: cutting bits off would change every other value.
            error = (actual.cpu().float() - expected.float()).abs()
            beyond_sums = error > _SUMS_AGREE * expected.abs().max().item()
            tipped = error <= torch.finfo(expected.dtype).eps * expected.abs()
            if error.isnan().any() or not tipped[beyond_sums].all() or beyond_sums.float().mean() > 1 / 64:
                return False
        elif actual is not expected:
            return False
    return True
