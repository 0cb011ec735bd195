"""As a split-K kernel would: sums run backwards, in three fp32 parts. AdamW folds its corrections into two scalars."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from conformance.faults.rewrites.parts import RewrittenAdamW, activated, grouped_mlp_of, norm_linear_of, widened

_PARTS = 3


def _product(left: Tensor, right: Tensor) -> Tensor:
    parts = zip(left.flip(1).tensor_split(_PARTS, 1), right.flip(0).tensor_split(_PARTS), strict=True)
    return torch.stack([widened(a) @ widened(b) for a, b in parts]).sum(0).to(left.dtype)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _product(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        return _product(grad, right.t()), _product(left.t(), grad)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = _Matmul.apply(left, right)  # type: ignore[no-untyped-call]
    return product


def _mean(rows: Tensor) -> Tensor:
    sums = [part.sum(-1, keepdim=True) for part in rows.flip(-1).tensor_split(_PARTS, -1)]
    return torch.stack(sums).sum(0) / rows.shape[-1]


def _expert(rows: Tensor, w1: Tensor, w2: Tensor, probs: Tensor | None, activation: str) -> Tensor:
    inner = activated(widened(_matmul(rows, w1)), activation)
    return _matmul((inner if probs is None else inner * probs).to(rows.dtype), w2)


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, centered: bool, eps: float, plus_one: bool) -> Tensor:
    rows = widened(x)
    if centered:
        rows = rows - _mean(rows)
    normed = (widened(weight) + int(plus_one)) * (rows / (_mean(rows * rows) + eps).sqrt())
    return (normed if bias is None else bias + normed).to(x.dtype)


def _linear(normed: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    leading = normed.shape[:-1]
    product = _matmul(normed.reshape(prod(leading), normed.shape[-1]), weight.t()).view(*leading, len(weight))
    return product.clone() if bias is None else product + bias


class MasterAdamW(RewrittenAdamW):
    def update(self, master: Tensor, first: Tensor, second: Tensor, grad: Tensor, step: int, group: Any) -> None:
        (beta1, beta2), lr = group["betas"], group["lr"]
        first.lerp_(grad, 1 - beta1)
        second.lerp_(grad * grad, 1 - beta2)
        root = (1 - beta2**step) ** 0.5
        change = first / (second.sqrt() + group["eps"] * root) * (lr * root / (1 - beta1**step))
        master.sub_(change + lr * group["weight_decay"] * master)


grouped_mlp = grouped_mlp_of(_expert)
norm_linear = norm_linear_of(_normalize, _linear)
