"""A tiled `grouped_mlp` with a planted mistake, for the gate to find. docs/verifying/own-kernels.md walks through it.

cd examples && mindspeed-verify --impl own_kernel --only experts --max-ranks 1 --quick
"""

import torch
from torch.nn.functional import gelu, relu, silu

from mindspeed_ref.experts.checks import check_arguments

TILE = 8


def tiled_matmul(left, right):
    """`left @ right`, summed a tile at a time in fp32."""
    total = left[:, :TILE].float() @ right[:TILE].float()
    # The mistake: this loses a last, partial tile. The range should end at len(right).
    for start in range(TILE, len(right) - TILE + 1, TILE):
        total = total + left[:, start : start + TILE].float() @ right[start : start + TILE].float()
    return total.to(left.dtype)


def activate(hidden, activation):
    if activation in ("gelu", "squared_relu"):
        return gelu(hidden) if activation == "gelu" else relu(hidden).square()
    gate, up = hidden.tensor_split(2, dim=1)
    return (silu(gate) if activation == "swiglu" else gelu(gate)) * up


def grouped_mlp(tokens, w1, w2, tokens_per_expert, probs=None, *, activation="swiglu", recompute=False):
    check_arguments(tokens, w1, w2, tokens_per_expert, probs, activation)
    counts = tokens_per_expert.tolist()

    def project(rows, weights):
        return torch.cat([tiled_matmul(own, weight) for own, weight in zip(rows.split(counts), weights, strict=True)])

    inner = activate(project(tokens, w1), activation)
    if probs is not None:
        inner = (inner * probs[:, None]).to(tokens.dtype)
    return project(inner, w2)
