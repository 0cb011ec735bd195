"""Megatron's protocol for adding a weight's gradient straight into its `main_grad` buffer."""

import torch
from torch import Tensor


def main_grad_of(weight: Tensor) -> Tensor | None:
    """The buffer to add to, if there is one. Megatron's FSDP makes its buffer only when it is handed a gradient."""
    return None if hasattr(weight, "__fsdp_param__") else getattr(weight, "main_grad", None)


def placeholder_grad(weight: Tensor) -> Tensor | None:
    """What autograd is to get, once the gradient has been added to `main_grad`."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    # Megatron's hook insists on a gradient, and reads it only for a weight that has another use as well.
    weight.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)
