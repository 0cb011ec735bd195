"""Token permute and unpermute. `places[t * k + j]` is the row of the j-th copy of token t."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _check(padded_mode: bool | None, **matrices: Tensor | None) -> None:
    """The bindings take less than the kernels under them."""
    if padded_mode:
        raise RuntimeError("MindSpeed's token permutation refuses padded_mode")
    for name, matrix in matrices.items():
        if matrix is not None and (matrix.dtype != torch.bfloat16 or matrix.dim() != 2):
            raise RuntimeError(f"{name} must be a bfloat16 matrix, not {matrix.dtype} of shape {list(matrix.shape)}")


def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = 0, padded_mode: bool | None = False
) -> list[Tensor]:
    _check(padded_mode, tokens=tokens)
    order = indices.flatten().argsort(stable=True)
    sources = order[: num_out_tokens or None] // (indices.shape[1] if indices.dim() == 2 else 1)
    # Through float32, so that the gradient of a token's copies is rounded once.
    return [tokens.float().index_select(0, sources).to(tokens.dtype), order.argsort().int()]


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool | None = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Copies that `num_out_tokens` cut off count as zero."""
    _check(padded_mode, permuted_tokens=permuted_tokens, probs=probs)
    if sorted_indices.dtype != torch.int32:
        raise RuntimeError(f"sorted_indices must be int32, not {sorted_indices.dtype}")
    rows = torch.cat([permuted_tokens, permuted_tokens.new_zeros(1, permuted_tokens.shape[1])]).float()
    copies = rows.index_select(0, sorted_indices.long().clamp(max=len(permuted_tokens)))
    if probs is not None:
        copies = (copies.unflatten(0, probs.shape) * probs.float().unsqueeze(-1)).sum(1)
    return copies.to(permuted_tokens.dtype)
