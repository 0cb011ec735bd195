"""The MoE block of a model that `moe_block` does not cover: with biases, a gate of its own, or a norm on the rows.

Shapes: T tokens, K experts a token, M = T * K rows, H hidden width, E experts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mindspeed_npu.arguments import describe
from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.backends.permutation import Permutation, Routing
from mindspeed_npu.experts.checks import check_block
from mindspeed_npu.experts.linear import PlainMatmuls, Projection
from mindspeed_npu.experts.observed import observed_mlp
from mindspeed_npu.experts.permutation import Origin, permute, unpermute
from mindspeed_npu.layernorm_linear.plan import autocast
from mindspeed_npu.recompute import CheckpointWithoutOutput

# CUDA's grouped matmul takes rows of whole 16 bytes.
_BIAS_DEPTH = 8


class Experts(NamedTuple):
    """Expert e gives `norm(activation(x @ w1[e] + b1[e]) @ w2[e] + b2[e], e)`. Both functions work row by row."""

    w1: Tensor
    w2: Tensor
    b1: Tensor | None
    b2: Tensor | None
    activation: Callable[[Tensor], Tensor]
    # Whether the activation halves its input's width.
    is_gated: bool
    norm: Callable[[Tensor, Tensor], Tensor] | None


@eager
def general_block(tokens: Tensor, experts: Experts, routing: Tensor, probs: Tensor) -> Tensor:
    """As `moe_block` with indices. Backward runs the activation again, in place of keeping its steps and its result."""
    tokens, w1, w2 = map(autocast, (tokens, experts.w1, experts.w2))
    slots = check_block(tokens, w1, w2, routing, probs, None, "swiglu" if experts.is_gated else "gelu")
    for name, bias, weight in (("b1", experts.b1, w1), ("b2", experts.b2, w2)):
        if bias is not None and (bias.shape, bias.device) != (weight.shape[::2], weight.device):
            raise ValueError(f"{name} must be {list(weight.shape[::2])} on {weight.device}; got {describe(bias)}")

    rows, row_probs, permutation = permute(tokens, probs, Routing(routing, len(w1), slots))
    matmuls = PlainMatmuls(permutation.counts)
    # Weighed before the second matmul, a row is not needed for its probability's gradient. A norm would undo that.
    scales = row_probs if experts.norm is None else torch.ones_like(row_probs, dtype=rows.dtype)

    def mlp(fc1: Projection, fc2: Projection) -> Tensor:
        checkpoint = CheckpointWithoutOutput()
        output = fc2(
            checkpoint.checkpoint(partial(_activate, experts.activation, matmuls), fc1(rows), experts.b1, scales)
        )
        checkpoint.discard_output_and_register_recompute(output)
        return output

    fc1 = Projection(w1, matmuls.suited_to(w1), origin=Origin(tokens, permutation))
    rows = observed_mlp(mlp, rows, None, fc1, Projection(w2, matmuls.suited_to(w2)), None, True, permutation.counts)
    if experts.b2 is not None:
        rows = rows + _scaled_bias(experts.b2, scales.to(rows.dtype), matmuls)
    if experts.norm is not None:
        rows = (experts.norm(rows, _expert_of_rows(routing, permutation)) * row_probs[:, None]).to(rows.dtype)
    return unpermute(rows, permutation)


def _activate(
    activation: Callable[[Tensor], Tensor], matmuls: PlainMatmuls, rows: Tensor, bias: Tensor | None, scales: Tensor
) -> Tensor:
    hidden = rows.clone() if getattr(activation, "inplace", False) else rows
    if bias is not None:
        # Under autocast an fp32 bias widens the sum, as in eager. Rounded again, it would cross a clamp more often.
        hidden = hidden.to(torch.promote_types(rows.dtype, bias.dtype)) + _scaled_bias(
            bias, rows.new_ones(len(rows)), matmuls
        )
    return (activation(hidden) * scales[:, None]).to(rows.dtype)


def _scaled_bias(bias: Tensor, scales: Tensor, matmuls: PlainMatmuls) -> Tensor:
    """Each row's bias times `scales` [M], in their dtype, by a thin matmul.

    Indexing would add up the bias's gradient in 16 bits, and on a card in an order that varies.
    """
    weight = functional.pad(bias.to(scales.dtype)[:, None], (0, 0, 0, _BIAS_DEPTH - 1))
    return Projection(weight, matmuls)(functional.pad(scales[:, None], (0, _BIAS_DEPTH - 1)))


def _expert_of_rows(routing: Tensor, permutation: Permutation) -> Tensor:
    numbers = routing.flatten().clamp(0, len(permutation.counts) - 1)
    return torch.empty_like(numbers).scatter_(0, permutation.places.flatten().long(), numbers)
