"""What MindSpeed saves in the place of masters under --reuse-fp32-param.

It adds 0x8000 to a master's bits, and keeps the upper half as the weight and the lower as the residual. What it saves
is the memory that held those halves:

- without data parallelism, each parameter's residuals and then its weights;
- with it, two adjacent shards of the weights. The residuals are under `shard_main_param_res`.
"""

from typing import Any

import torch
from torch import Tensor

RESIDUALS = "shard_main_param_res"
UNREADABLE = (
    "the masters are MindSpeed's split memory, and the weights in it are not the model's. Load the model first, from "
    "the same checkpoint. One in torch_dist lacks the lower halves: give --no-load-optim"
)
_RUN, _RUNS = 256, 64


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.int16)


def joined(weights: Tensor, residuals: Tensor) -> Tensor:
    return (torch.stack([residuals, weights], dim=1).view(torch.int32).view(-1) - 0x8000).view(torch.float32)


def is_split(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """Whether each weight, of whole parameters, is the second half of what was saved for it."""
    holds_weights = all(
        weight.dtype == torch.bfloat16 and torch.equal(bits_of(saved)[weight.numel() :], bits_of(weight))
        for weight, saved in pairs
    )
    # Zeros, and a lone value, can read the same both ways.
    return holds_weights and any(saved.numel() > 1 and saved.any() for _, saved in pairs)


def unsplit(saved: Tensor) -> Tensor:
    residuals, weights = bits_of(saved).view(2, saved.numel())
    return joined(weights, residuals).view(saved.shape)


def looks_split(saved: Tensor) -> bool:
    """Tells without the model. Where a master has its lower half, split memory has long runs of weights.

    Half of all weights start with the bits 0011 and half with 1011, as a sixteenth each of true lower halves do.
    """
    if saved.dtype != torch.float32 or not (count := saved.numel() // _RUN):
        return False
    runs = saved.detach().flatten()[: count * _RUN].view(count, _RUN)[:: max(count // _RUNS, 1)]
    starts = runs.cpu().view(torch.int32) & 0xF000
    shares = [(starts == start).float().mean(1) for start in (0x3000, 0xB000)]
    return bool((torch.minimum(*shares) > 1 / 3).any())


def restore_ties(masters: list[Tensor], states: list[dict[str, Any]]) -> None:
    """Corrects each imported master in place, and replaces the second moment in its state.

    Under --npu-deterministic, MindSpeed takes a unit off some ties, and negates the second moment everywhere else.
    """
    pairs = [(master, state) for master, state in zip(masters, states, strict=True) if "exp_avg_sq" in state]
    if any((state["exp_avg_sq"] < 0).any() for _, state in pairs):
        for master, state in pairs:
            master.view(torch.int32).add_(state["exp_avg_sq"].cpu() > 0)
            state["exp_avg_sq"] = state["exp_avg_sq"].abs()
