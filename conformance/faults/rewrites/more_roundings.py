"""As a chain of small operators would: every step is stored in the inputs' dtype. AdamW is torch's own."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from conformance.faults.rewrites.parts import RewrittenAdamW, activated, grouped_mlp_of, norm_linear_of, widened


def _expert(rows: Tensor, w1: Tensor, w2: Tensor, probs: Tensor | None, activation: str) -> Tensor:
    """The probability is rounded, and comes after the second matmul."""
    output = activated(rows @ w1, activation) @ w2
    return output if probs is None else output * probs.to(rows.dtype)


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, centered: bool, eps: float, plus_one: bool) -> Tensor:
    """Llama's norm, which rounds before the gain and after it."""
    rows = widened(x)
    if centered:
        rows = rows - rows.mean(-1, keepdim=True)
    unit = (rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)
    normed = unit * (weight + 1 if plus_one else weight)
    return normed if bias is None else normed + bias


def _linear(normed: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = normed @ weight.t()
    return product if bias is None else product + bias


class MasterAdamW(RewrittenAdamW):
    def update(self, master: Tensor, first: Tensor, second: Tensor, grad: Tensor, step: int, group: Any) -> None:
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        settings.update(zip(("beta1", "beta2"), group["betas"], strict=True), amsgrad=False, maximize=False)
        adamw([master], [grad], [first], [second], [], [torch.tensor(step - 1.0)], foreach=False, **settings)


grouped_mlp = grouped_mlp_of(_expert)
norm_linear = norm_linear_of(_normalize, _linear)
