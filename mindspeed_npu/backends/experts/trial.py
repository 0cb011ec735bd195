"""Short trials of a card's kernels against the portable ones on the host. Each names the first wrong result."""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from mindspeed_npu.backends.experts import portable
from mindspeed_npu.backends.experts.groups import Groups

# An idle expert, one beyond any tile, and ends that are aligned to nothing.
_COUNTS = (3, 0, 131, 2)
_ROWS, _DEPTH, _WIDTH = sum(_COUNTS), 136, 24


def of_activation(
    forward: Callable[..., Tensor], backward: Callable[..., tuple[Tensor, Tensor | None]], device: torch.device
) -> str | None:
    """A gated activation for each nonlinearity that has one, on several tiles each way."""
    rows, width = 11, 261
    grad, probs = _integers(rows, width) / 2, torch.linspace(0.5, 1, rows, dtype=torch.float32)
    for activation in ("swiglu", "geglu", "squared_relu"):
        hidden = _integers(rows, width * (2 if activation in portable.GATED else 1), period=13) / 2
        there = hidden.to(device), probs.to(device), activation
        expected = (
            portable.activate(hidden, probs, activation),
            *portable.activate_backward(grad, hidden, probs, activation),
        )
        for ours, known in zip((forward(*there), *backward(grad.to(device), *there)), expected, strict=True):
            # One step of bf16, and the fp32 roundings of terms that cancel.
            if ours is None or known is None or not torch.allclose(ours.cpu(), known, rtol=2**-7, atol=2**-10):
                return activation
    return None


def of_accumulation(accumulate: Callable[..., None], device: torch.device) -> str | None:
    x, grad, groups = _operands()
    expected = _integers(len(_COUNTS), _DEPTH, _WIDTH).float()
    total = expected.to(device, copy=True)
    accumulate(x.to(device), grad.to(device), groups, total)
    portable.accumulate_wgrad(x, grad, groups, expected)
    return None if torch.equal(total.cpu(), expected) else "the accumulated gradient"


def of_matmuls(matmul: Callable[..., Tensor], wgrad: Callable[..., Tensor], device: torch.device) -> str | None:
    x, grad, groups = _operands()
    weight = _integers(len(_COUNTS), _DEPTH, _WIDTH, period=3)
    for name, kernel, known, left, right in (
        ("forward", matmul, portable.matmul, x, weight),
        ("dgrad", matmul, portable.matmul, grad, weight.mT),
        ("wgrad", wgrad, portable.wgrad, x, grad),
    ):
        expected, there = known(left.float(), right.float(), groups).bfloat16(), (left.to(device), right.to(device))
        # The result is likely to get this memory, so that an idle expert's unwritten gradient shows.
        torch.full_like(expected, torch.nan, device=device)
        if not torch.equal(kernel(*there, groups).cpu(), expected):
            return name
    return None


def _operands() -> tuple[Tensor, Tensor, Groups]:
    return _integers(_ROWS, _DEPTH), _integers(_ROWS, _WIDTH, period=7), Groups(torch.tensor(_COUNTS, device="cpu"))


def _integers(*shape: int, period: int = 5) -> Tensor:
    """Their sums are exact in fp32, in any order."""
    return (torch.arange(prod(shape), device="cpu") % period - period // 2).view(shape).bfloat16()
