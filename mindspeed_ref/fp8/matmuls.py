"""The three matmuls of a linear map: both operands are rounded to 8 bits, in tiles along the axis that is summed.

`scales` holds the delayed scale of each role that has one. Products are in fp32 or wider, and are rounded once.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from mindspeed_ref.fp8.quantizer import dequantize, quantize
from mindspeed_ref.fp8.recipe import Recipe


class _Rounding:
    def __init__(self, recipe: Recipe, scales: Mapping[str, Tensor] | None = None) -> None:
        self.recipe, self.scales = recipe, scales or {}

    def rounded(self, x: Tensor, role: str, axis: int) -> Tensor:
        quantized = quantize(x, self.recipe.scheme(role, axis), self.scales.get(role))
        return dequantize(quantized, torch.promote_types(x.dtype, torch.float32))


class QuantizedDense(_Rounding):
    """x [M, K], weight [N, K], grad [M, N]."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = (self.rounded(x, "input", -1) @ self.rounded(weight, "weight", -1).T).to(x.dtype)
        return product if bias is None else product + bias

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return (self.rounded(grad, "grad", -1) @ self.rounded(weight, "weight", -2)).to(grad.dtype)

    def wgrad(self, x: Tensor, grad: Tensor) -> Tensor:
        return (self.rounded(grad, "grad", -2).T @ self.rounded(x, "input", -2)).to(x.dtype)


class QuantizedGrouped(_Rounding):
    """x [M, K] sorted by expert, weight [E, K, N], grad [M, N]. Each expert's weight is a matrix of its own."""

    def __init__(self, recipe: Recipe, tokens_per_expert: Tensor, scales: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(recipe, scales)
        self.counts = tokens_per_expert.tolist()

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        pairs = zip(self.runs(x, "input", -1), self.rounded(weight, "weight", -2), strict=True)
        return torch.cat([rows @ matrix for rows, matrix in pairs]).to(x.dtype)

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        pairs = zip(self.runs(grad, "grad", -1), self.rounded(weight, "weight", -1), strict=True)
        return torch.cat([rows @ matrix.T for rows, matrix in pairs]).to(grad.dtype)

    def wgrad(self, x: Tensor, grad: Tensor) -> Tensor:
        pairs = zip(self.runs(x, "input", -2), self.runs(grad, "grad", -2), strict=True)
        return torch.stack([rows.T @ grad_rows for rows, grad_rows in pairs]).to(x.dtype)

    def runs(self, x: Tensor, role: str, axis: int) -> list[Tensor]:
        """Each expert's rounded rows. A scale for the whole matrix is shared by all experts; a tile never is."""
        if self.recipe.scheme(role, axis).tile is None:
            return list(self.rounded(x, role, axis).split(self.counts))
        return [self.rounded(rows, role, axis) for rows in x.split(self.counts)]
