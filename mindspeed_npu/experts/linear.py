"""A grouped linear map under autograd, and where its weight gradient goes.

Shapes: M rows, K input features, N output features, E experts.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.autograd.first_order import first_order
from mindspeed_npu.autograd.main_grad import main_grad_of, placeholder_grad
from mindspeed_npu.backends import experts as kernels
from mindspeed_npu.experts.permutation import Origin, gather
from mindspeed_npu.matmuls import GroupedMatmuls


class PlainMatmuls:
    """`GroupedMatmuls` in the operands' own dtype.

    Empty operands stop here: given one, the vendor's operator reports success and leaves its result unwritten.
    """

    quantized = False
    _transposes_wgrad = False

    def __init__(self, tokens_per_expert: Tensor) -> None:
        self._groups = kernels.Groups(tokens_per_expert)

    def suited_to(self, weight: Tensor) -> "PlainMatmuls":
        """The same, with gradients laid out as `weight` is. Autograd would otherwise copy that of a transposed one."""
        suited = copy.copy(self)
        suited._transposes_wgrad = weight.mT.is_contiguous() and not weight.is_contiguous()
        return suited

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        if not (x.numel() and weight.numel()):
            return x.new_zeros(x.shape[0], weight.shape[2])
        return kernels.matmul(
            x.contiguous(), weight if weight.mT.is_contiguous() else weight.contiguous(), self._groups
        )

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self.forward(grad, weight.transpose(1, 2))

    def wgrad(self, x: Tensor, grad: Tensor) -> Tensor:
        if not (x.numel() and grad.numel()):
            return x.new_zeros(self._groups.experts, x.shape[1], grad.shape[1])
        if self._transposes_wgrad:
            return kernels.wgrad(grad.contiguous(), x.contiguous(), self._groups).mT
        return kernels.wgrad(x.contiguous(), grad.contiguous(), self._groups)

    def accumulate_wgrad(self, x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
        if x.numel() and grad.numel():
            kernels.accumulate_wgrad(x.contiguous(), grad.contiguous(), self._groups, main_grad)


class PostponedGrad:
    """Where backward leaves the operands of a weight gradient, for a later node of the graph to compute it.

    That node must have the weight among its inputs and return the gradient, so that the weight's hooks fire after it.
    """

    def __init__(self, *, keeps_input: bool = True) -> None:
        self.keeps_input = keeps_input
        self._left: tuple[Projection, Tensor | None, Tensor] | None = None

    def leave(self, projection: "Projection", x: Tensor | None, grad: Tensor) -> None:
        self._left = projection, x, grad

    def compute(self, restored_input: Tensor | None = None) -> Tensor | None:
        """Returns what autograd is to get for the weight. The caller restores an input that was not kept."""
        if self._left is None:
            return None
        (projection, x, grad), self._left = self._left, None
        x = x if self.keeps_input else restored_input
        assert x is not None
        return projection.weight_grad(x, grad)


@dataclass(frozen=True)
class Projection:
    """One call of a grouped linear map.

    `weight` is [E, K, N], or a contiguous parameter that is read as `shape`. With `into_main_grad`, a weight that has
    a `main_grad` gets its gradient added there. With `DenseMatmuls`, it is one expert's map, and `weight` is [N, K].
    Given the `origin` of its input, backward keeps that instead, and gathers the input again.
    """

    weight: Tensor
    matmuls: GroupedMatmuls
    shape: tuple[int, int, int] | None = None
    into_main_grad: bool = False
    postponed: PostponedGrad | None = None
    origin: Origin | None = None

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = _GroupedLinear.apply(x, self.weight, self)  # type: ignore[no-untyped-call]
        return output

    def stacked(self, weight: Tensor) -> Tensor:
        """Views the weight, or anything of its shape, as [E, K, N]."""
        return weight if self.shape is None else weight.view(self.shape)

    def weight_grad(self, x: Tensor, grad: Tensor) -> Tensor | None:
        """Computes the weight's gradient, and returns what autograd is to get."""
        main_grad = main_grad_of(self.weight) if self.into_main_grad else None
        if main_grad is None:
            return self.matmuls.wgrad(x, grad).view(self.weight.shape)
        self.matmuls.accumulate_wgrad(x, grad, self.stacked(main_grad))
        return placeholder_grad(self.weight)


@first_order("grouped_mlp")
class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, projection: Projection) -> Tensor:
        needs_dgrad, needs_wgrad, _ = ctx.needs_input_grad
        keeps_input = needs_wgrad and (projection.postponed is None or projection.postponed.keeps_input)
        kept, ctx.permutation = projection.origin or (x, None)
        ctx.save_for_backward(kept if keeps_input else None, weight if needs_dgrad else None)
        # Only autograd may hold the tokens, or its hooks and checkpoints could not free them.
        ctx.projection = projection if projection.origin is None else replace(projection, origin=None)
        # The same goes for a weight that was made for this call, as by autocast or LoRA. Its shape is enough.
        if not (isinstance(weight, torch.nn.Parameter) or projection.into_main_grad):
            ctx.projection = replace(ctx.projection, weight=torch.empty(weight.shape, device="meta"))
        return projection.matmuls.forward(x, projection.stacked(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        projection: Projection = ctx.projection
        needs_dgrad, needs_wgrad, _ = ctx.needs_input_grad
        # The gradient of a sum arrives expanded, and both matmuls would copy it.
        grad = grad.contiguous()
        grad_x = projection.matmuls.dgrad(grad, projection.stacked(weight)) if needs_dgrad else None
        if not needs_wgrad:
            return grad_x, None, None
        if x is not None and ctx.permutation is not None:
            x = gather(x, ctx.permutation)
        if projection.postponed is not None:
            projection.postponed.leave(projection, x, grad)
            return grad_x, None, None
        return grad_x, projection.weight_grad(x, grad), None
