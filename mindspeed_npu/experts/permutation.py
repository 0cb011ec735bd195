"""Sorting tokens by expert, and summing their rows again, under autograd. Each is the other's backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.backends import permutation as kernels
from mindspeed_npu.backends.permutation import Permutation, Routing


class Origin(NamedTuple):
    """What rows were gathered from. Backward can keep this in their place, at a K-th of the size."""

    tokens: Tensor
    permutation: Permutation


@eager
def permute(tokens: Tensor, probs: Tensor, routing: Routing) -> tuple[Tensor, Tensor, Permutation]:
    """Returns the rows [T * K, H] of `tokens` [T, H], their probabilities [T * K], and where they lie."""
    row_probs, permutation = _Sort.apply(probs, routing.choices, routing)  # type: ignore[no-untyped-call]
    return _Gather.apply(tokens, permutation), row_probs, permutation  # type: ignore[no-untyped-call]


@eager
def unpermute(rows: Tensor, permutation: Permutation) -> Tensor:
    """Returns the sum of each token's rows, [T, H]."""
    total: Tensor = _Combine.apply(rows, permutation)  # type: ignore[no-untyped-call]
    return total


def gather(tokens: Tensor, permutation: Permutation) -> Tensor:
    """The rows of `permute`, outside autograd."""
    if not (tokens.numel() and permutation.places.numel()):
        return tokens.new_empty(permutation.places.numel(), tokens.shape[1])
    return kernels.gather(tokens, permutation)


def _combine(rows: Tensor, permutation: Permutation) -> Tensor:
    if not rows.numel():
        return rows.new_zeros(len(permutation.places), rows.shape[1])
    return kernels.combine(rows, permutation)


@first_order("moe_block")
class _Sort(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, probs: Tensor, choices: Tensor, routing: Routing) -> tuple[Tensor, Permutation]:
        if len(probs) and routing.top_k:
            row_probs, permutation = kernels.sort(probs, routing)
        else:
            places = probs.new_empty(len(probs), routing.top_k, dtype=torch.int32)
            counts = probs.new_zeros(routing.experts, dtype=torch.int64)
            row_probs, permutation = probs.new_empty(0), Permutation(places, counts, None)
        ctx.save_for_backward(choices if routing.is_map else None)
        ctx.permutation, ctx.shape = permutation, probs.shape
        return row_probs, permutation

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, None, None]:
        if not len(grad):
            return grad.new_zeros(ctx.shape), None, None
        return kernels.unsort(grad, ctx.permutation, *ctx.saved_tensors), None, None


@first_order("moe_block")
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return gather(tokens, permutation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _combine(grad, ctx.permutation), None


@first_order("moe_block")
class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return _combine(rows, permutation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return gather(grad, ctx.permutation), None
