"""Grouped matmul, and its form that accumulates a weight gradient in fp32."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.chips import active_chip
from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.limits import FLOAT_CODES, FLOATS, HALVES, Limits, is_transposed

_MAX_GROUPS_IN_ONE_WEIGHT = 1024
_MAX_GROUPS_IN_LISTS = 128
_MAX_INNERMOST = 65535
_CUTS_ROWS, _CUTS_CONTRACTION, _CUTS_NOTHING = 0, 2, -1

_limits = Limits("npu_grouped_matmul")


def group_slices(
    limits: Limits, group_list: Tensor | Sequence[int] | None, kind: int | None, total: int
) -> list[slice]:
    """The groups of an axis of length `total`, from running totals (kind 0 or None) or counts (kind 1)."""
    kind = kind or 0
    limits.require(group_list is not None, "group_list is needed")
    limits.require(kind in (0, 1), "group_list_type must be 0 or 1")
    if isinstance(group_list, Tensor):
        limits.dtype("group_list", group_list, (torch.int64,))
        limits.axes("group_list", group_list, 1, 1)
        group_list = group_list.tolist()
    values = list(group_list or ())
    limits.require(1 <= len(values) <= _MAX_GROUPS_IN_ONE_WEIGHT, f"there must be 1 to 1024 groups, not {len(values)}")
    limits.require(kind == 0 or len(values) > 1, "group_list cannot hold a single count; pass running totals")
    groups = [slice(*ends) for ends in pairwise([0, *(accumulate(values) if kind else values)])]
    limits.require(all(group.start <= group.stop for group in groups), "group_list gives a group a negative size")
    limits.require(groups[-1].stop == total, f"group_list must cover {total} rows, not {groups[-1].stop}")
    return groups


def _check_innermost(limits: Limits, *operands: Tensor) -> None:
    for operand in operands:
        length = operand.shape[-2 if is_transposed(operand) else -1]
        limits.require(length <= _MAX_INNERMOST, f"an operand's innermost axis must be at most 65535, not {length}")


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _limits.require(x.shape[-1] == weight.shape[0], f"x has K = {x.shape[-1]} but weight has K = {weight.shape[0]}")
    product = x.float() @ weight.float()
    return product if bias is None else product + bias


def grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    output_dtype: Any = None,
    tuning_config: Any = None,
    **others: Any,
) -> Sequence[Tensor | None]:
    """The 16- and 32-bit forms. quant_matmul.py registers them together with the 8-bit ones."""
    _limits.unmodelled(**others)
    _limits.dtype("x", x[0], FLOATS)
    for operand in (*x, *weight):
        _limits.dtype("each operand", operand, (x[0].dtype,))
        _limits.axes("each operand", operand, 2, 6)
    _limits.require(output_dtype in (None, x[0].dtype, FLOAT_CODES[x[0].dtype]), "the output has the dtype of x")
    for each in bias or ():
        _limits.dtype("bias", each, (torch.float16 if x[0].dtype == torch.float16 else torch.float32,))
    _check_innermost(_limits, *x, *weight)
    _limits.require(max(len(x), len(weight)) <= _MAX_GROUPS_IN_LISTS, "lists hold at most 128 groups")
    one_output = split_item in (2, 3)
    if group_type == _CUTS_CONTRACTION:
        _limits.require(not bias, "group_type 2 takes no bias")
        _limits.require(one_output, "group_type 2 gives one output")
        return [_weight_gradients(x, weight, group_list, group_list_type)]

    _limits.require(group_type in (_CUTS_ROWS, _CUTS_NOTHING, None), "group_type must be -1, 0 or 2")
    _limits.require(all(each.is_contiguous() or not is_transposed(each) for each in x), "x must not be transposed")
    stacked = len(weight) == 1 and weight[0].dim() == 3
    _limits.require(not (stacked and isinstance(group_list, list)), "a 3-D weight needs group_list as a tensor")
    weights = list(weight[0]) if stacked else weight
    biases: Sequence[Tensor | None] = list(bias[0]) if bias and stacked else bias or [None] * len(weights)
    pieces = x
    if len(x) == 1 and (group_type == _CUTS_ROWS or group_list is not None):
        _limits.axes("x", x[0], 2, 2)
        pieces = [x[0][rows] for rows in group_slices(_limits, group_list, group_list_type, len(x[0]))]
    _limits.require(len(pieces) == len(weights) == len(biases), f"{len(pieces)} groups need as many weights and biases")
    if not any(each.numel() for each in x):
        return [None] * (1 if one_output else len(pieces))
    products = [*map(_product, pieces, weights, biases)]
    return [torch.cat(products)] if one_output else products


def _weight_gradients(
    x: Sequence[Tensor], dy: Sequence[Tensor], group_list: Tensor | Sequence[int] | None, kind: int | None
) -> Tensor | None:
    _limits.unmodelled(**{"group_type 2 on lists": len(x) > 1 or len(dy) > 1})
    _limits.axes("x", x[0], 2, 2)
    _limits.axes("weight", dy[0], 2, 2)
    _limits.require(x[0].shape[1] == len(dy[0]), f"x has K = {x[0].shape[1]} but weight has K = {len(dy[0])}")
    groups = group_slices(_limits, group_list, kind, len(dy[0]))
    if not x[0].numel():
        return None  # CANN reports success without launching, and the output stays unwritten.
    _limits.require(x[0].t().is_contiguous(), "with group_type 2, x must be a transposed view")
    return torch.stack([_product(x[0][:, rows], dy[0][rows]) for rows in groups])


@models("npu_grouped_matmul_add_", "npu_grouped_matmul_add")
def grouped_matmul_add(
    total: Tensor,
    x: Tensor,
    dy: Tensor,
    group_list: Tensor,
    *,
    transpose_x: bool = True,
    transpose_weight: bool = False,
    group_type: int = _CUTS_CONTRACTION,
    group_list_type: int | None = 0,
) -> Tensor:
    """Both forms change `total`."""
    limits = Limits("npu_grouped_matmul_add_")
    limits.require(transpose_x and not transpose_weight and group_type == 2, "only x.T @ weight, cut by rows, exists")
    limits.dtype("input", total, (torch.float32,))
    limits.dtype("x", x, HALVES)
    limits.dtype("weight", dy, (x.dtype,))
    limits.axes("x", x, 2, 2)
    limits.axes("weight", dy, 2, 2)
    limits.require(len(x) == len(dy), f"x has {len(x)} rows but weight has {len(dy)}")
    _check_innermost(limits, x, dy)
    # Before the 950 the argument is dropped, and counts are read as running totals.
    groups = group_slices(limits, group_list, (group_list_type or 0) if active_chip() == "950" else 0, len(x))
    k, n = x.shape[1], dy.shape[1]
    limits.shape("input", total, (len(groups) * k, n) if total.dim() == 2 else (len(groups), k, n))
    for slot, rows in zip(total.view(len(groups), k, n), groups, strict=True):
        if rows.start < rows.stop:
            slot += x[rows].float().t() @ dy[rows].float()
    return total
