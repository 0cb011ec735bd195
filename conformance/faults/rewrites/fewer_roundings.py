"""As a fully fused kernel would: nothing is stored in 16 bits before the result. AdamW computes in fp64."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from conformance.faults.rewrites.parts import RewrittenAdamW, activated, grouped_mlp_of, norm_linear_of, widened


def _expert(rows: Tensor, w1: Tensor, w2: Tensor, probs: Tensor | None, activation: str) -> Tensor:
    inner = activated(widened(rows) @ widened(w1), activation)
    if probs is not None:
        inner = inner * probs.to(inner.dtype)
    return (inner @ widened(w2)).to(rows.dtype)


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, centered: bool, eps: float, plus_one: bool) -> Tensor:
    rows = widened(x)
    if centered:
        rows = rows - rows.mean(-1, keepdim=True)
    normed = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * (widened(weight) + int(plus_one))
    return normed if bias is None else normed + bias


def _linear(normed: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(normed, widened(weight), None if bias is None else widened(bias)).to(weight.dtype)


class MasterAdamW(RewrittenAdamW):
    def update(self, master: Tensor, first: Tensor, second: Tensor, grad: Tensor, step: int, group: Any) -> None:
        (beta1, beta2), lr, grad = group["betas"], group["lr"], grad.double()
        first.copy_(beta1 * first.double() + (1 - beta1) * grad)
        second.copy_(beta2 * second.double() + (1 - beta2) * grad * grad)
        direction = first.double() / (1 - beta1**step) / ((second.double() / (1 - beta2**step)).sqrt() + group["eps"])
        master.copy_(master.double() * (1 - lr * group["weight_decay"]) - lr * direction)


grouped_mlp = grouped_mlp_of(_expert)
norm_linear = norm_linear_of(_normalize, _linear)
