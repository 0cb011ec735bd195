"""Grouped and accumulating matmuls. As in the bindings, autograd sees none of them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from conformance.against.errors import NoStandInError

Groups = Tensor | Sequence[int]
Gradients = tuple[list[Tensor], list[Tensor], list[Tensor]]
_BY_ROWS, _BY_INNER = 0, 2


def _slices(groups: Groups, are_counts: int | None, length: int) -> list[slice]:
    # The kernel that takes a list reads it as ends, whatever the caller says.
    ends = list(groups) if not isinstance(groups, Tensor) else groups.tolist()
    if are_counts and isinstance(groups, Tensor):
        ends = list(accumulate(ends))
    slices = [slice(*pair) for pair in pairwise([0, *ends])]
    if any(not each.start <= each.stop <= length for each in slices):
        raise RuntimeError(f"The groups must end in rising order within {length} rows, not at {ends}")
    return slices


@torch.no_grad()
def npu_gmm(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    bias: Sequence[Tensor],
    group_list: Groups | None,
    group_type: int | None,
    group_list_type: int | None,
) -> list[Tensor]:
    """Rows after the last group are left unwritten."""
    if len(x) != 1 or len(weight) != 1 or group_list is None or group_type not in (_BY_ROWS, _BY_INNER):
        raise NoStandInError("The stand-in for npu_gmm takes one input and one weight, grouped along m or k.")
    (left,), (right,) = x, weight
    if left.dtype != right.dtype:
        raise RuntimeError(f"npu_gmm needs x and weight of one dtype, not {left.dtype} and {right.dtype}")
    if group_type == _BY_INNER:
        slices = _slices(group_list, group_list_type, len(right))
        return [torch.stack([left[:, each].float() @ right[each].float() for each in slices]).to(left.dtype)]
    slices = _slices(group_list, group_list_type, len(left))
    if right.dim() != 3 or len(slices) != len(right):
        raise RuntimeError(f"npu_gmm got {len(slices)} groups for a weight of shape {list(right.shape)}")
    y = left.new_empty(len(left), right.shape[-1])
    for group, rows in enumerate(slices):
        product = left[rows].float() @ right[group].float()
        y[rows] = product + bias[0][group] if bias else product
    return [y]


def npu_gmm_backward_fusion(
    grad: Sequence[Tensor], weight: Sequence[Tensor], group_list: Groups | None, group_list_type: int | None
) -> Gradients:
    return npu_gmm(grad, [each.mT for each in weight], [], group_list, _BY_ROWS, group_list_type), [], []


def npu_gmm_backward(
    grad: Sequence[Tensor],
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    group_list: Groups | None,
    group_list_type: int | None,
) -> Gradients:
    dx, _, _ = npu_gmm_backward_fusion(grad, weight, group_list, group_list_type)
    (dw,) = npu_gmm([x[0].mT], grad, [], group_list, _BY_INNER, group_list_type)
    return dx, [dw.reshape(weight[0].shape)], []


def npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    _total(C).add_(x.detach().float().mT @ weight.detach().float())


def npu_groupmatmul_add_fp32(x: Tensor, weight: Tensor, group_list: Tensor, grad: Tensor) -> None:
    totals = _total(grad).view(len(group_list), x.shape[-1], weight.shape[-1])
    for total, rows in zip(totals, _slices(group_list, False, len(x)), strict=True):
        npu_matmul_add_fp32(x[rows], weight[rows], total)


def _total(total: Tensor) -> Tensor:
    if total.dtype != torch.float32:
        raise RuntimeError(f"The accumulator must be float32, not {total.dtype}")
    return total.data
