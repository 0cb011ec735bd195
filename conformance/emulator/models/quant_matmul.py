"""Matmuls of 8-bit operands with their scales: dense and grouped, and the forms that accumulate in fp32.

Here both operands have the contraction last: [rows, K] and [columns, K]. Products are exact in fp64.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.formats import decode, is_e8m0, powers_of_two
from conformance.emulator.models.grouped import group_slices, grouped_matmul
from conformance.emulator.models.limits import FLOAT_CODES, Limits, is_transposed
from conformance.emulator.models.quantize import spread

_MX_BLOCK = 32
_TILE = 128


@dataclass(frozen=True)
class _Operand:
    """Unscaled values, and their scales in fp64: one, one a row, [row tiles, K tiles], or MX [rows, K / 64, 2]."""

    values: Tensor
    scale: Tensor
    is_mx: bool

    def transposed(self) -> "_Operand":
        scale = self.scale.transpose(-3, -2) if self.is_mx else self.scale.mT if self.scale.dim() > 1 else self.scale
        return replace(self, values=self.values.mT, scale=scale)

    def scaled(self, limits: Limits, tile_rows: int = 1, tile_k: int = _TILE) -> Tensor:
        rows, k = self.values.shape[-2:]
        if self.is_mx:
            limits.shape("an MX scale", self.scale, (rows, -(-k // (2 * _MX_BLOCK)), 2))
            return self.values * spread(self.scale.flatten(-2), _MX_BLOCK, k, -1)
        if self.scale.dim() <= 1:
            limits.require(self.scale.numel() in (1, rows), f"a scale must hold 1 or {rows} values")
            return self.values * self.scale.reshape(-1, 1)
        limits.shape("a block scale", self.scale, (-(-rows // tile_rows), -(-k // tile_k)))
        return self.values * spread(spread(self.scale, tile_k, k, -1), tile_rows, rows, -2)


def _operand(
    limits: Limits, name: str, codes: Tensor, scale: Tensor | None, dtype: int | None, scale_dtype: int | None
) -> _Operand:
    values = decode(limits, name, codes, dtype)
    if scale is None:
        return _Operand(values, values.new_ones(1), False)
    if is_e8m0(scale, scale_dtype):
        limits.dtype(f"with MX scales, {name}", codes, (torch.float8_e4m3fn, torch.float8_e5m2))
        limits.axes(f"the MX scale of {name}", scale, 3, 4)
        return _Operand(values, powers_of_two(scale), True)
    limits.dtype(f"unless its dtype argument says E8M0, the scale of {name}", scale, (torch.float32, torch.bfloat16))
    return _Operand(values, scale.double(), False)


def _product(limits: Limits, left: _Operand, right: _Operand, group_sizes: Sequence[int] | None = None) -> Tensor:
    k, other_k = left.values.shape[-1], right.values.shape[-1]
    limits.require(k == other_k, f"the operands have K = {k} and K = {other_k}")
    limits.require(left.is_mx == right.is_mx, "both operands or neither must have MX scales")
    defaults = (1, 1, _MX_BLOCK) if left.is_mx else (1, _TILE, _TILE)
    m, n, tile_k = (size or default for size, default in zip(group_sizes or defaults, defaults, strict=True))
    limits.require(not left.is_mx or (m, n, tile_k) == defaults, "with MX scales group_sizes must be [1, 1, 32]")
    return left.scaled(limits, m, tile_k) @ right.scaled(limits, n, tile_k).mT


@models("npu_quant_matmul")
def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: Sequence[int] | None = None,
    **others: Any,
) -> Tensor:
    limits = Limits("npu_quant_matmul")
    integers = output_dtype not in FLOAT_CODES.values() or (bias is not None and not bias.is_floating_point())
    limits.unmodelled(**others, **{"an integer output or bias": integers})
    limits.require(x1.numel() and x2.numel(), "the operands must not be empty")
    left = _operand(limits, "x1", x1, pertoken_scale, x1_dtype, pertoken_scale_dtype)
    right = _operand(limits, "x2", x2, scale, x2_dtype, scale_dtype).transposed()
    product = _product(limits, left, right, group_sizes)
    return product if bias is None else product + bias


def _gradient_operands(limits: Limits, x1: Tensor, x2: Tensor, x2_scale: Tensor, **options: Any) -> list[_Operand]:
    """The documents give x1 as [K, M]. The vendor's tests pass its transposed view, with its scales likewise."""
    limits.chips("950")
    limits.axes("x1", x1, 2, 2)
    limits.axes("x2", x2, 2, 2)
    left = _operand(limits, "x1", x1, options.get("x1_scale"), options.get("x1_dtype"), options.get("x1_scale_dtype"))
    right = _operand(limits, "x2", x2, x2_scale, options.get("x2_dtype"), options.get("x2_scale_dtype"))
    hifloat8 = x1.dtype == x2.dtype == torch.uint8
    limits.require(hifloat8 or (left.is_mx and right.is_mx), "the operands must be MXFP8, or HiFloat8")
    is_view = x1.shape[1] == len(x2) and x1.t().is_contiguous()
    limits.require(is_view or len(x1) == len(x2), "x1 must be [K, M], or the transposed view of that")
    if not is_view:
        left = left.transposed() if left.is_mx else replace(left, values=left.values.mT)
    return [left, right.transposed() if right.is_mx else replace(right, values=right.values.mT)]


@models("npu_add_quant_matmul_")
def add_quant_matmul_(total: Tensor, x1: Tensor, x2: Tensor, x2_scale: Tensor, **options: Any) -> Tensor:
    limits = Limits("npu_add_quant_matmul_")
    left, right = _gradient_operands(limits, x1, x2, x2_scale, **options)
    limits.require(left.is_mx or left.scale.numel() == right.scale.numel() == 1, "HiFloat8 takes scalar scales")
    product = _product(limits, left, right, options.get("group_sizes"))
    limits.dtype("input", total, (torch.float32,))
    limits.shape("input", total, product.shape)
    return total + product.float()


def _products_by_contraction(limits: Limits, operands: Sequence[_Operand], groups: Sequence[slice]) -> Tensor:
    def part(operand: _Operand, index: int, group: slice) -> _Operand:
        if operand.is_mx:
            rows, k = operand.values.shape
            limits.shape("a grouped MX scale", operand.scale, (rows, k // 64 + len(groups), 2))
            scale = operand.scale[:, group.start // 64 + index :][:, : -(-(group.stop - group.start) // 64)]
        else:
            limits.require(len(operand.scale) == len(groups), "each group needs its own scale")
            scale = operand.scale[index]
        return replace(operand, values=operand.values[:, group], scale=scale)

    parts = ([part(operand, index, group) for operand in operands] for index, group in enumerate(groups))
    return torch.stack([_product(limits, left, right) for left, right in parts])


@models("npu_add_quant_gmm_")
def add_quant_gmm_(
    total: Tensor, x1: Tensor, x2: Tensor, x2_scale: Tensor, group_list: Tensor, **options: Any
) -> Tensor:
    limits = Limits("npu_add_quant_gmm_")
    limits.require(not options.get("group_sizes"), "group_sizes must be None")
    operands = _gradient_operands(limits, x1, x2, x2_scale, **options)
    limits.require(len(x2), "K must be positive")
    groups = group_slices(limits, group_list, options.get("group_list_type", 0), len(x2))
    products = _products_by_contraction(limits, operands, groups)
    limits.dtype("input", total, (torch.float32,))
    limits.shape("input", total, products.shape)
    return total + products.float()


@models("npu_grouped_matmul")
def any_grouped_matmul(x: Sequence[Tensor], weight: Sequence[Tensor], **options: Any) -> Sequence[Tensor | None]:
    return (
        _grouped_quant_matmul(x, weight, **options)
        if x[0].element_size() == 1
        else grouped_matmul(x, weight, **options)
    )


def _grouped_quant_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    scale: Sequence[Tensor] = (),
    per_token_scale: Sequence[Tensor] = (),
    group_list: Tensor | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    output_dtype: int | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
    **others: Any,
) -> list[Tensor | None]:
    limits = Limits("npu_grouped_matmul")
    lists = len(x) > 1 or len(weight) > 1 or split_item < 2
    limits.unmodelled(**others, **{"lists of 8-bit operands": lists, "no scales": not (scale and per_token_scale)})
    limits.require(
        output_dtype in FLOAT_CODES.values(), "8-bit operands need output_dtype float16, bfloat16 or float32"
    )
    limits.require(group_type in (0, 2), "group_type must be 0 or 2")
    limits.axes("x", x[0], 2, 2)
    left = _operand(limits, "x", x[0], per_token_scale[0], x_dtype, per_token_scale_dtype)
    right = _operand(limits, "weight", weight[0], scale[0], weight_dtype, scale_dtype)
    groups = group_slices(limits, group_list, group_list_type, x[0].shape[1 if group_type == 2 else 0])
    if not x[0].numel():
        return [None]
    if group_type == 2:
        limits.require(x[0].t().is_contiguous(), "with group_type 2, x must be a transposed view")
        right = right.transposed() if right.is_mx else replace(right, values=right.values.mT)
        return [_products_by_contraction(limits, [left, right], groups)]

    limits.require(x[0].is_contiguous() or not is_transposed(x[0]), "x must not be transposed")
    limits.axes("weight", weight[0], 3, 3)
    limits.require(len(weight[0]) == len(right.scale) == len(groups), "each group needs its own weight and scale")
    # Where there are as many rows as groups, [groups] means one for each row; [groups, 1] is never in doubt.
    by_row = right.scale.dim() > 2 or left.scale.shape == x[0].shape[:1]
    limits.require(by_row or left.scale.numel() == len(groups), "per_token_scale must go by row or by group")
    products = []
    for index, rows in enumerate(groups):
        tokens = replace(left, values=left.values[rows], scale=left.scale[rows if by_row else index])
        expert = replace(right, values=right.values[index], scale=right.scale[index])
        products.append(_product(limits, tokens, expert.transposed()))
    return [torch.cat(products)]
