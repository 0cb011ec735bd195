"""The quantizers: by a given scale, by tensor, token or block, and by MX blocks with a power of two for each."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.emulator.dispatch.registry import models
from conformance.emulator.models.formats import E4M3, E5M2, E8M0_BIAS, E8M0_NAN, INT8, Format, format_named
from conformance.emulator.models.grouped import group_slices
from conformance.emulator.models.limits import FLOATS, HALVES, Limits

Fill = Callable[[Tensor], object]


def _as_bytes(codes: Tensor) -> Fill:
    return lambda target: target.view(torch.uint8).copy_(codes)


def _by_amax(x: Tensor, scale: Tensor, form: Format) -> Fill:
    """A scale of zero belongs to values that are zero, and gives zeros."""
    return _as_bytes(form.encode(x / scale.where(scale != 0, 1)))


def _scale(amax: Tensor, form: Format, dst_type_max: float) -> Tensor:
    return amax / torch.tensor(dst_type_max or form.largest, dtype=torch.float32)


@models("npu_quantize")
def quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int = 1, div_mode: bool = True
) -> Fill:
    limits = Limits("npu_quantize")
    form = format_named(limits, dtype)
    limits.dtype("input", x, FLOATS)
    limits.dtype("scales", scales, FLOATS)
    shape = [1] * x.dim()
    if scales.numel() > 1:
        axis = axis if div_mode or axis == -2 else -1
        shape[axis] = x.shape[axis]
        limits.shape("scales", scales, (x.shape[axis],) if div_mode or scales.dim() == 1 else tuple(shape))
    scaled = (torch.div if div_mode else torch.mul)(x.float(), scales.float().reshape(shape))
    return _as_bytes(form.encode(scaled if zero_points is None else scaled + zero_points.reshape(shape)))


@models("npu_dynamic_quant")
def dynamic_quant(
    x: Tensor, *, dst_type: int | None = None, quant_mode: str = "pertoken", dst_type_max: float = 0.0, **others: Any
) -> tuple[Fill, Fill]:
    limits = Limits("npu_dynamic_quant")
    limits.unmodelled(**others)
    form = format_named(limits, 1 if dst_type is None else dst_type)
    limits.dtype("input", x, HALVES)
    limits.axes("input", x, 2, 8)
    limits.require(x.numel(), "input must not be empty")
    axes = {"pertoken": [-1], "perchannel": [-2], "pertensor": list(range(x.dim()))}
    limits.require(quant_mode in axes, f"quant_mode must be one of {', '.join(axes)}")
    scale = _scale(x.float().abs().amax(axes[quant_mode], keepdim=True), form, dst_type_max)
    return _by_amax(x.float(), scale, form), lambda target: target.copy_(scale.view(target.shape))


def _block_amax(x: Tensor, size: int, axis: int = -1) -> Tensor:
    x = x.abs().movedim(axis, -1)
    return torch.unflatten(pad(x, (0, -x.shape[-1] % size)), -1, (-1, size)).amax(-1).movedim(-1, axis)


def spread(scale: Tensor, size: int, length: int, axis: int) -> Tensor:
    """One scale for each element along an axis, from one for each block."""
    return scale.repeat_interleave(size, axis).narrow(axis, 0, length)


@models("npu_dynamic_block_quant")
def dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> tuple[Fill, Tensor]:
    limits = Limits("npu_dynamic_block_quant")
    form = format_named(limits, dst_type)
    limits.dtype("x", x, HALVES)
    limits.axes("x", x, 2, 3)
    limits.require(x.numel(), "x must not be empty")
    limits.require(round_mode == form.round_mode, f"round_mode must be {form.round_mode!r} for this dst_type")
    if form is INT8:
        limits.chips("a2", "a3")
    rows, columns = ((1,), (128,)) if form is INT8 else ((1, 128, 256, 512), (64, 128, 192, 256))
    limits.require(row_block_size in rows and col_block_size in columns, f"blocks must be {rows} by {columns}")
    scale = _scale(_block_amax(_block_amax(x.float(), col_block_size), row_block_size, -2), form, dst_type_max)
    if min_scale:
        scale = scale.clamp(max=1 / min_scale)
    each = spread(spread(scale, col_block_size, x.shape[-1], -1), row_block_size, x.shape[-2], -2)
    return _by_amax(x.float(), each, form), scale


def _mx_format(limits: Limits, x: Tensor, dst_type: int, round_mode: str, others: dict[str, Any]) -> Format:
    limits.chips("950")
    limits.unmodelled(**others)
    form = format_named(limits, dst_type)
    limits.require(form in (E4M3, E5M2), "dst_type must be E4M3 or E5M2")
    limits.require(round_mode == "rint", "round_mode must be 'rint'")
    limits.dtype("input", x, HALVES)
    return form


def _mx(x: Tensor, form: Format, axis: int, size: int) -> tuple[Tensor, Tensor]:
    """Codes, and E8M0 exponents in pairs: `axis` counts the pairs, and a last axis of 2 is added."""
    axis %= x.dim()
    amax = _block_amax(x.double(), size, axis)
    shared = (amax.log2().floor() - math.floor(math.log2(form.largest))).clamp(min=-E8M0_BIAS)
    shared = shared.where(amax.isfinite(), torch.nan)
    codes = form.encode((x / spread(shared.exp2(), size, x.shape[axis], axis)).float())
    exponents = (shared + E8M0_BIAS).nan_to_num(E8M0_NAN).to(torch.uint8).movedim(axis, -1)
    pairs = pad(exponents, (0, exponents.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return codes, pairs.movedim(-2, axis)


@models("npu_dynamic_mx_quant")
def dynamic_mx_quant(
    x: Tensor, *, axis: int = -1, round_mode: str = "rint", dst_type: int = 296, block_size: int = 32, **others: Any
) -> tuple[Fill, ...]:
    limits = Limits("npu_dynamic_mx_quant")
    form = _mx_format(limits, x, dst_type, round_mode, others)
    limits.require(block_size in range(32, 1025, 32), "block_size must be a multiple of 32, up to 1024")
    limits.require(x.numel(), "input must not be empty")
    return tuple(map(_as_bytes, _mx(x, form, axis, block_size)))


@models("npu_dynamic_mx_quant_with_dual_axis")
def dynamic_mx_quant_with_dual_axis(
    x: Tensor, *, round_mode: str = "rint", dst_type: int = 296, **others: Any
) -> tuple[Fill, ...]:
    limits = Limits("npu_dynamic_mx_quant_with_dual_axis")
    form = _mx_format(limits, x, dst_type, round_mode, others)
    limits.axes("input", x, 2, 7)
    limits.require(x.numel(), "input must not be empty")
    return tuple(map(_as_bytes, (*_mx(x, form, -1, 32), *_mx(x, form, -2, 32))))


@models("npu_grouped_dynamic_mx_quant")
def grouped_dynamic_mx_quant(
    x: Tensor, group_index: Tensor, *, round_mode: str = "rint", dst_type: int = 23, blocksize: int = 32, **others: Any
) -> tuple[Fill, Fill]:
    """Blocks restart with each group, whose scales begin at row start // 64 + group. The other rows stay unwritten."""
    limits = Limits("npu_grouped_dynamic_mx_quant")
    form = _mx_format(limits, x, dst_type, round_mode, others)
    limits.axes("x", x, 2, 2)
    limits.dtype("group_index", group_index, (torch.int32,))
    limits.require(blocksize == 32, "blocksize must be 32")
    groups = group_slices(limits, group_index.long(), 0, len(x))
    codes = torch.empty(x.shape, dtype=torch.uint8)
    scales = torch.full((len(x) // 64 + len(groups), x.shape[1], 2), E8M0_NAN, dtype=torch.uint8)
    for index, rows in enumerate(groups):
        if x[rows].numel():
            codes[rows], pairs = _mx(x[rows], form, 0, 32)
            scales[rows.start // 64 + index :][: len(pairs)] = pairs
    return _as_bytes(codes), _as_bytes(scales)
