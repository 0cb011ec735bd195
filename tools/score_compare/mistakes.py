"""The wrong code that the reported faults need, each written anew from its report's description."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tools.score_compare.edits import Change, Operands, backward
from tools.score_compare.models import IGNORED
from tools.score_compare.training import Edit, Run


def phases_in_bf16(module: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    phases = (position_ids[..., None].to(x.dtype) * module.inv_freq.to(x.dtype)).repeat(1, 1, 2)
    return phases.cos(), phases.sin()


def rotate_neighbours(x: Tensor) -> Tensor:
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def tiled_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Operands:
    return q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1), mask


def window(size: int) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], Operands]:
    def change(q: Tensor, k: Tensor, v: Tensor, _mask: Tensor | None) -> Operands:
        seen = torch.ones(1, 1, q.shape[2], k.shape[2]).tril().triu(1 - size)
        return q, k, v, seen.log().to(q.dtype)

    return change


def swapped_gate(module: Any, gate_up: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """The experts read the two halves of their first matrix in the other order."""
    stored = module.gate_up_proj
    vars(module)["gate_up_proj"] = stored.roll(stored.shape[1] // 2, dims=1)
    result = gate_up(*arguments)
    del vars(module)["gate_up_proj"]
    return result


def stale_where_idle(gradient: Tensor) -> Tensor:
    """An expert without tokens keeps what was in memory: here the largest gradient of another."""
    sizes = gradient.abs().amax(dim=(1, 2), keepdim=True)
    return torch.where(sizes == 0, gradient[sizes.argmax()], gradient)


def misread(tensor: Tensor) -> Tensor:
    """What a kernel sees that takes a transposed tensor for a contiguous one."""
    return tensor.transpose(0, 1).reshape(tensor.shape)


def overwrites_its_gradient(_module: nn.Module, inner: Change, x: Tensor) -> Tensor:
    """The input's gradient is stored over the output's, which the residual branch has yet to use."""
    incoming: list[Tensor] = []

    def keep(gradient: Tensor) -> Tensor:
        incoming.append(gradient)
        return gradient

    return backward(inner(backward(x, lambda gradient: incoming.pop().copy_(gradient))), keep)


def norm_without_offset(module: Any, x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:], module.weight, module.eps)


def unbiased_layer_norm(module: nn.LayerNorm, x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x.float(), dim=-1, keepdim=True)
    return ((x - mean) * (variance + module.eps).rsqrt() * module.weight + module.bias).to(x.dtype)


def shifts_again(_model: nn.Module, inner: Callable[..., object], labels: Tensor, **inputs: Tensor) -> object:
    return inner(labels=nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED), **inputs)


def untie(run: Run) -> None:
    head = run.model.get_submodule("lm_head")
    head.weight = nn.Parameter(head.get_parameter("weight").detach().clone())
    run.optimizer.param_groups[0]["params"].append(head.weight)


def left_out_of_optimizer(name: str) -> Edit:
    def edit(run: Run) -> None:
        matrices = run.optimizer.param_groups[0]
        matrices["params"] = [p for p in matrices["params"] if p is not run.model.get_parameter(name)]

    return edit


def misread_update(name: str) -> Edit:
    """The update is right, and lands on the wrong elements."""

    def edit(run: Run) -> None:
        weight = run.model.get_parameter(name).data
        before = weight.clone()

        def scatter(*_: object) -> None:
            before.copy_(weight.copy_(before + misread(weight - before)))

        run.optimizer.register_step_post_hook(scatter)

    return edit
