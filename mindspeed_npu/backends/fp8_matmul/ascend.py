"""8-bit products on the Ascend 950's operators.

They read transposition from strides, and want an operand's scales laid out as the operand is.
"""

from typing import Any

import torch
import torch_npu
from torch import Tensor

from mindspeed_npu.backends import unless
from mindspeed_npu.backends.ascend_operators import objection
from mindspeed_npu.backends.experts import Groups
from mindspeed_npu.backends.fp8 import Quantized, Scheme
from mindspeed_npu.backends.fp8.ascend import vendor_dtype
from mindspeed_npu.backends.fp8.tables import TORCH_DTYPE
from mindspeed_npu.backends.fp8_matmul.operand import Operand
from mindspeed_npu.backends.fp8_matmul.portable import wgrad_by_expert

_GROUPED_MATMUL = "npu_grouped_matmul (8-bit)"
_SPLIT_ROWS, _SPLIT_SUMMED_AXIS = 0, 2


def _matmul_objection(a: Quantized, b: Quantized, dtype: torch.dtype, into: Tensor | None = None) -> str | None:
    name = "npu_add_quant_matmul_" if _adds_in_place(a.scheme, into) else "npu_quant_matmul"
    return objection(name, a.codes, b.codes) or objection(name, b.codes)


@unless(_matmul_objection)
def matmul(a: Quantized, b: Quantized, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
    scheme, operands = a.scheme, (_codes(a.codes, a.scheme), _codes(b.codes, b.scheme), _scales(b, -2))
    sizes = None if scheme.tile is None else [1, 1, 32] if scheme.microscaled else [1, 128, 128]
    if into is not None and _adds_in_place(scheme, into):
        types = _types(scheme, ("x1_dtype", "x2_dtype"), ("x1_scale_dtype", "x2_scale_dtype"))
        torch_npu.npu_add_quant_matmul_(into, *operands, x1_scale=_scales(a, -1), group_sizes=sizes, **types)
        return into
    product: Tensor = torch_npu.npu_quant_matmul(
        *operands,
        pertoken_scale=_scales(a, -1),
        output_dtype=dtype if into is None else torch.float32,
        group_sizes=sizes,
        **_types(scheme, ("x1_dtype", "x2_dtype"), ("pertoken_scale_dtype", "scale_dtype")),
    )
    return product if into is None else into.add_(product)


@unless(lambda a, b, groups, dtype: objection(_GROUPED_MATMUL, a.codes, b.codes, groups=groups.experts))
def grouped_matmul(a: Quantized, b: Quantized, groups: Groups, dtype: torch.dtype) -> Tensor:
    left = _codes(a.codes, a.scheme), _scales(a, -1, groups.experts)
    right = _codes(b.codes, b.scheme), _scales(b, -2, groups.experts)
    return _grouped(left, right, a.scheme, groups, _SPLIT_ROWS, dtype)


def _wgrad_objection(x: Operand, grad: Operand, groups: Groups, into: Tensor | None = None) -> str | None:
    if x.scheme.microscaled and (reason := objection("npu_grouped_dynamic_mx_quant", x.values)):
        return reason
    name = "npu_add_quant_gmm_" if _adds_in_place(x.scheme, into) else _GROUPED_MATMUL
    return objection(name, x.values, grad.values, groups=groups.experts)


@unless(_wgrad_objection)
def grouped_wgrad(x: Operand, grad: Operand, groups: Groups, into: Tensor | None = None) -> Tensor:
    scheme = x.scheme
    if scheme.tile is not None and not scheme.microscaled:
        # No operator starts 128-row tiles afresh at each group. This path needs the counts on the host.
        return wgrad_by_expert(matmul, x, grad, groups, into)
    (codes, scales), right = _quantize_runs(x, groups), _quantize_runs(grad, groups)
    left = codes.t(), scales.transpose(0, 1) if scheme.microscaled else scales
    if into is None:
        return _grouped(left, right, scheme, groups, _SPLIT_SUMMED_AXIS, x.values.dtype)
    if not _adds_in_place(scheme, into):
        return into.add_(_grouped(left, right, scheme, groups, _SPLIT_SUMMED_AXIS, torch.float32))
    types = _types(scheme, ("x1_dtype", "x2_dtype"), ("x1_scale_dtype", "x2_scale_dtype"))
    torch_npu.npu_add_quant_gmm_(into, left[0], *right, groups.ends(into.device), x1_scale=left[1], **types)
    return into


def _quantize_runs(x: Operand, groups: Groups) -> tuple[Tensor, Tensor]:
    if not x.scheme.microscaled:
        whole = x.quantized()
        return _codes(whole.codes, x.scheme), _scales(whole, -2, groups.experts)
    codes, pairs = torch_npu.npu_grouped_dynamic_mx_quant(
        x.values.contiguous(), groups.ends(x.device).int(), dst_type=vendor_dtype(x.scheme.format), blocksize=32
    )
    return codes, pairs


def _grouped(
    left: tuple[Tensor, Tensor],
    right: tuple[Tensor, Tensor],
    scheme: Scheme,
    groups: Groups,
    group_type: int,
    dtype: torch.dtype,
) -> Tensor:
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [left[0]],
        [right[0]],
        per_token_scale=[left[1]],
        scale=[right[1]],
        group_list=groups.ends(left[0].device),
        group_type=group_type,
        split_item=3,
        output_dtype=dtype,
        **_types(scheme, ("x_dtype", "weight_dtype"), ("per_token_scale_dtype", "scale_dtype")),
    )
    return products[0]


def _adds_in_place(scheme: Scheme, into: Tensor | None) -> bool:
    """The accumulating operators take only MXFP8 and HiFloat8, into contiguous fp32."""
    if into is None or into.dtype != torch.float32 or not into.is_contiguous():
        return False
    return scheme.microscaled or scheme.format == "hif8"


def _types(scheme: Scheme, of_codes: tuple[str, str], of_scales: tuple[str, str]) -> dict[str, Any]:
    """Keywords that name the types which travel as uint8."""
    if scheme.format == "hif8":
        return dict.fromkeys(of_codes, torch_npu.hifloat8)
    return dict.fromkeys(of_scales, torch_npu.float8_e8m0fnu) if scheme.microscaled else {}


def _codes(codes: Tensor, scheme: Scheme) -> Tensor:
    return codes.view(TORCH_DTYPE.get(scheme.format, torch.uint8))


def _scales(operand: Quantized, axis: int, groups: int = 1) -> Tensor:
    """The scales of an operand that is summed over `axis`, in the vendor's layout."""
    scheme, scales = operand.scheme, operand.scales
    if scheme.tile is None:
        return scales.reshape(-1).expand(groups).contiguous()
    across = -3 - axis
    if _is_transposed(operand.codes):
        scales = _scales(operand.transposed(), across)
        return scales.transpose(-3, -2) if scheme.microscaled else scales.mT
    if scheme.microscaled:
        if (breadth := scheme.tile[across]) > 1:
            scales = scales.repeat_interleave(breadth, across).narrow(across, 0, operand.codes.shape[across])
        if scales.shape[axis] % 2:
            scales = torch.cat([scales, torch.zeros_like(scales.narrow(axis, 0, 1))], axis)
        scales = scales.unflatten(axis, (-1, 2)).movedim(axis, -1)
    # Unlike `contiguous()`, this also resets the strides of axes of length one, which torch_npu reads too.
    return scales.contiguous().view(-1).view(scales.shape)


def _is_transposed(codes: Tensor) -> bool:
    """As torch_npu sees it: a single row or column may be either."""
    return codes.shape[-2:] != (1, 1) and codes.stride(-1) == codes.stride(-2) * codes.shape[-2]
