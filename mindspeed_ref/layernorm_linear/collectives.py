"""The two ways in which a tensor reaches every rank. Each rank uses all of it, so its gradients are summed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Sum(torch.autograd.Function):
    """The transpose of `Replicate`. It is a function too, so that gradients can be differentiated."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Replicate.apply(grad, ctx.group), None  # type: ignore[no-untyped-call]


class Replicate(torch.autograd.Function):
    """Every rank already holds the same tensor."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None  # type: ignore[no-untyped-call]


class Gather(torch.autograd.Function):
    """Every rank holds an equal part of axis 0."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        parts = [part.new_empty(part.shape) for _ in range(group.size())]
        dist.all_gather(parts, part.contiguous(), group=group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = Replicate.apply(_Sum.apply(grad, ctx.group), ctx.group)  # type: ignore[no-untyped-call]
        return total.tensor_split(ctx.group.size())[ctx.group.rank()], None
