"""Launches the Triton kernels. A device must first show that they agree with the portable ones."""

import torch
import triton
from torch import Tensor

from mindspeed_npu.backends.dispatch import unless
from mindspeed_npu.backends.permutation import portable, triton_kernels
from mindspeed_npu.backends.permutation.layout import Permutation, Routing
from mindspeed_npu.backends.triton_runtime import launch, tried, tuned
from mindspeed_npu.backends.triton_runtime.launching import Jitted


def _tile(device: torch.device) -> int:
    # On CUDA, 16 bytes of bf16 for each thread of four warps.
    return tuned(device, cuda=1024, ascend=4096)


def _move(kernel: Jitted, source: Tensor, rows: int, permutation: Permutation) -> Tensor:
    (tokens, top_k), width, tile = permutation.places.shape, source.shape[1], _tile(source.device)
    target, tiles = source.new_empty(rows, width), tokens * triton.cdiv(width, tile)
    operands = source.resolve_neg().contiguous(), target, permutation.places, permutation.routed
    launch(kernel, tiles, *operands, tiles, width, TOP_K=top_k, TILE=tile, num_warps=4)
    return target


def _gather(tokens: Tensor, permutation: Permutation) -> Tensor:
    return _move(triton_kernels.gather, tokens, permutation.places.numel(), permutation)


def _combine(rows: Tensor, permutation: Permutation) -> Tensor:
    return _move(triton_kernels.combine, rows, len(permutation.places), permutation)


def _first_disagreement(device: torch.device) -> str | None:
    """On a tile and a part of one, with and without spare rows. Sums of small integers are exact."""
    choices, width = torch.tensor([[2, 0], [1, 3], [0, 2]]), _tile(device) + 5
    rows = (torch.arange(choices.numel() * width) % 61).view(-1, width).bfloat16()
    for routing in (Routing(choices, 3, 2), Routing(choices, 4, 2, full=True)):
        _, known = portable.sort(choices.float(), routing)
        there = Permutation(known.places.to(device), known.counts, None if routing.full else known.routed.to(device))  # type: ignore[union-attr]
        if not torch.equal(_gather(rows[:3].to(device), there).cpu(), portable.gather(rows[:3], known)):
            return "the gather"
        if not torch.equal(_combine(rows.to(device), there).cpu(), portable.combine(rows, known)):
            return "the combination"
    return None


_device_objection = tried("permutation", _first_disagreement)


def _objection(source: Tensor, permutation: Permutation) -> str | None:
    return "the Triton kernels sum in fp32" if source.dtype == torch.float64 else _device_objection(source.device)


gather, combine = unless(_objection)(_gather), unless(_objection)(_combine)
