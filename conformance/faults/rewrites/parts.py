"""What the rewrites share: all that is not arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import mindspeed_ref
from mindspeed_ref.experts import checks as expert_checks
from mindspeed_ref.layernorm_linear import checks as norm_checks
from mindspeed_ref.layernorm_linear.collectives import Gather, Replicate

# From one expert's rows, w1, w2, probabilities as a column, and the activation's name.
Expert = Callable[[Tensor, Tensor, Tensor, Tensor | None, str], Tensor]
# From x, the norm's weight and bias, whether to subtract the mean, eps, and whether the weight is zero-centred.
Norm = Callable[[Tensor, Tensor, Tensor | None, bool, float, bool], Tensor]
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def grouped_mlp_of(expert: Expert) -> Callable[..., Tensor]:
    def grouped_mlp(
        tokens: Tensor,
        w1: Tensor,
        w2: Tensor,
        tokens_per_expert: Tensor,
        probs: Tensor | None = None,
        *,
        activation: str = "swiglu",
        recompute: bool = False,
    ) -> Tensor:
        expert_checks.check_arguments(tokens, w1, w2, tokens_per_expert, probs, activation)
        counts = tokens_per_expert.tolist()
        columns = [None] * len(counts) if probs is None else probs[:, None].split(counts)
        operands = zip(tokens.split(counts), w1, w2, columns, strict=True)
        return torch.cat([expert(*own, activation) for own in operands])

    return grouped_mlp


def norm_linear_of(normalize: Norm, linear: Linear) -> Callable[..., Tensor]:
    def norm_linear(
        x: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: str = "rms",
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        group: ProcessGroup | None = None,
        sequence_parallel: bool = False,
        recompute: bool = False,
    ) -> Tensor:
        norm_checks.check_arguments(x, norm_weight, norm_bias, weight, bias, norm, eps, group, sequence_parallel)
        normed = normalize(x, norm_weight, norm_bias, norm == "layer", eps, zero_centered_gamma)
        if group is not None:
            normed = (Gather if sequence_parallel else Replicate).apply(normed, group)  # type: ignore[no-untyped-call]
        return linear(normed, weight, bias)

    return norm_linear


class RewrittenAdamW(mindspeed_ref.MasterAdamW):
    """The reference's state and checks around another `update`."""

    def update(self, master: Tensor, first: Tensor, second: Tensor, grad: Tensor, step: int, group: Any) -> None:
        """Changes the master and both moments in place."""
        raise NotImplementedError

    def _formula(self, state: dict[str, Any], grad: Tensor, step: int, group: dict[str, Any]) -> dict[str, Tensor]:
        if group["amsgrad"] or group["differentiable"] or not group["decoupled_weight_decay"]:
            return super()._formula(state, grad, step, group)
        grad = -grad if group["maximize"] else grad
        self.update(state["master"], state["exp_avg"], state["exp_avg_sq"], grad, step, group)
        return state


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def activated(hidden: Tensor, activation: str) -> Tensor:
    """By torch's own operators, in the dtype of `hidden`."""
    if activation == "squared_relu":
        return hidden.relu().square()
    if activation == "gelu":
        return torch.nn.functional.gelu(hidden)
    gate, up = hidden.tensor_split(2, dim=1)
    return (torch.nn.functional.silu(gate) if activation == "swiglu" else torch.nn.functional.gelu(gate)) * up
