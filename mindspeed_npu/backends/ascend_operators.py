"""The one table of the vendor's operators: the chips that have each, and the limits that its documentation states.

torch_npu checks few of these limits itself, and several operators answer a call outside them with unwritten memory.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

A2, A3, A5 = "a2", "a3", "950"
# The first match counts. Older chips match nothing, and get the portable kernels.
_CHIP_OF_PREFIX = {"Ascend910_95": A5, "Ascend950": A5, "Ascend910_93": A3, "Ascend910B": A2}

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)
_LONGEST_INNER_AXIS = 65535
HANS_FEWEST_ELEMENTS = 32768
HANS_ELEMENT_MULTIPLE = 64

# A limit reads `chip`, `tensors` (the main operands), `first` (the first of them) and the sizes that the caller names.
Limit = Callable[[SimpleNamespace], bool]


@dataclass(frozen=True)
class Operator:
    chips: tuple[str, ...]
    # The dtypes that the main operands may have. Empty where the caller's formats decide.
    dtypes: tuple[torch.dtype, ...] = ()
    limits: Mapping[str, Limit] = field(default_factory=dict)
    # The name in torch_npu, if the row is one form of an operator that has several.
    attribute: str | None = None


_NOT_EMPTY: dict[str, Limit] = {"a non-empty input": lambda call: call.first.numel() > 0}
_ONE_DTYPE: dict[str, Limit] = {"operands of one dtype": lambda call: len({t.dtype for t in call.tensors}) == 1}
_UP_TO_8_AXES: dict[str, Limit] = {"1 to 8 axes": lambda call: 1 <= call.first.dim() <= 8}
_NORM: dict[str, Limit] = {"2 to 8 axes": lambda call: 2 <= call.first.dim() <= 8}
_SWIGLU = {**_NOT_EMPTY, **_UP_TO_8_AXES}
_GROUPED: dict[str, Limit] = {
    # Given no rows, the operator reports success and writes nothing.
    "non-empty operands": lambda call: all(tensor.numel() for tensor in call.tensors),
    "at most 1024 groups": lambda call: call.groups <= 1024,
    "an innermost axis of at most 65535": lambda call: all(_inner_axis(t) <= _LONGEST_INNER_AXIS for t in call.tensors),
}
_HANS: dict[str, Limit] = {
    "at least 32768 elements": lambda call: call.first.numel() >= HANS_FEWEST_ELEMENTS,
    "a multiple of 64 elements": lambda call: call.first.numel() % HANS_ELEMENT_MULTIPLE == 0,
}
_COLLECTIVE_MATMUL: dict[str, Limit] = {
    **_ONE_DTYPE,
    **_NOT_EMPTY,
    "2, 4 or 8 ranks, or beyond A2 also 16 or 32": lambda call: (
        call.ranks in ((2, 4, 8) if call.chip == A2 else (2, 4, 8, 16, 32))
    ),
    "a contracted axis from 256 to 65534": lambda call: 256 <= call.first.shape[-1] < _LONGEST_INNER_AXIS,
}
_EXCHANGE_MATMUL: dict[str, Limit] = {
    **_ONE_DTYPE,
    "8, 16, 32, 64 or 128 ranks": lambda call: call.ranks in (8, 16, 32, 64, 128),
    "at most 32 experts a rank and 256 in all": lambda call: call.groups <= 32 and call.groups * call.ranks <= 256,
    "widths below 65536": lambda call: max(call.tensors[1].shape[1:]) <= _LONGEST_INNER_AXIS,
    "1 to 52428799 tokens": lambda call: 1 <= call.first.shape[0] < 52_428_800,
    "a top-k from 2 to 8": lambda call: 2 <= call.top_k <= 8,
    "at least 2 MB of tokens a card": lambda call: call.first.nbytes >= 2 << 20,
}
_ATTENTION: dict[str, Limit] = {
    **_ONE_DTYPE,
    **_NOT_EMPTY,
    "at most 256 heads": lambda call: call.first.shape[2] <= 256,
    "at most 768 features a head": lambda call: call.first.shape[3] <= 768,
    "values no wider than keys": lambda call: call.tensors[-1].shape[3] <= call.first.shape[3],
    "sequences of at most 1M tokens": lambda call: max(map(len, call.tensors)) <= 1 << 20,
}
_PACKED_ATTENTION: dict[str, Limit] = {
    **_ATTENTION,
    "at most 1M tokens in all": lambda call: call.first.shape[0] * call.first.shape[1] <= 1 << 20,
}
_ROTARY: dict[str, Limit] = {
    **_NOT_EMPTY,
    "fewer than 896 features a head": lambda call: call.first.shape[3] < 896,
    "fewer than 1000 samples and heads": lambda call: max(call.first.shape[1:3]) < 1000,
}
_INTERLEAVED_ROTARY: dict[str, Limit] = {
    **_ROTARY,
    "fewer than 1000 heads in all samples": lambda call: call.first.shape[1] * call.first.shape[2] < 1000,
    "the same angles for every sample": lambda call: call.angle_samples == 1,
}
_ROUTING_MAP = Operator(
    (A2, A3),
    _FLOATS,
    {
        "a top-k below 512": lambda call: call.top_k < 512,
        "fewer than 16777215 rows": lambda call: call.tokens * call.top_k < 16_777_215,
    },
)
_QUANTIZER = Operator((A5,), _HALVES, _NOT_EMPTY)

OPERATORS: Mapping[str, Operator] = {
    # The documentation of these seven is silent on the later chips; they are CANN's basic operators.
    "npu_rms_norm": Operator((A2, A3, A5), _FLOATS, _NORM),
    "npu_rms_norm_backward": Operator((A2, A3, A5), _FLOATS, _NORM),
    "npu_swiglu": Operator((A2, A3, A5), _FLOATS, _SWIGLU),
    "npu_swiglu_backward": Operator((A2, A3, A5), _FLOATS, _SWIGLU),
    "npu_fusion_attention": Operator((A2, A3, A5), _FLOATS, _ATTENTION),
    "npu_fusion_attention (packed)": Operator((A2, A3, A5), _FLOATS, _PACKED_ATTENTION, "npu_fusion_attention"),
    "npu_rotary_mul": Operator((A2, A3, A5), _FLOATS, _ROTARY),
    "npu_rotary_mul (interleaved)": Operator((A2, A3, A5), _FLOATS, _INTERLEAVED_ROTARY, attribute="npu_rotary_mul"),
    "npu_grouped_matmul": Operator((A2, A3, A5), _FLOATS, {**_ONE_DTYPE, **_GROUPED}),
    "npu_grouped_matmul_add_": Operator((A2, A3, A5), _HALVES, {**_ONE_DTYPE, **_GROUPED}),
    "npu_moe_token_permute_with_routing_map": _ROUTING_MAP,
    "npu_moe_token_permute_with_routing_map_grad": _ROUTING_MAP,
    "npu_moe_token_unpermute_with_routing_map": _ROUTING_MAP,
    "npu_moe_token_unpermute_with_routing_map_grad": _ROUTING_MAP,
    "npu_hans_encode": Operator((A2, A3), _FLOATS, _HANS),
    "npu_hans_decode": Operator((A2, A3), _FLOATS, _HANS),
    "empty_with_swapped_memory": Operator((A2, A3)),
    "npu_apply_adam_w": Operator((A2, A3, A5), _FLOATS, {**_NOT_EMPTY, **_UP_TO_8_AXES}),
    "npu_all_gather_base_mm": Operator((A2, A3, A5), _HALVES, _COLLECTIVE_MATMUL),
    "npu_mm_reduce_scatter_base": Operator((A2, A3, A5), _HALVES, _COLLECTIVE_MATMUL),
    "npu_alltoallv_gmm": Operator((A3,), _HALVES, _EXCHANGE_MATMUL),
    "npu_gmm_alltoallv": Operator((A3,), _HALVES, _EXCHANGE_MATMUL),
    "npu_quantize": _QUANTIZER,
    "npu_dynamic_quant": _QUANTIZER,
    "npu_dynamic_block_quant": _QUANTIZER,
    "npu_dynamic_mx_quant": _QUANTIZER,
    "npu_grouped_dynamic_mx_quant": _QUANTIZER,
    "npu_quant_matmul": Operator((A5,), (), _NOT_EMPTY),
    "npu_add_quant_matmul_": Operator((A5,), (), _NOT_EMPTY),
    "npu_add_quant_gmm_": Operator((A5,), (), _GROUPED),
    "npu_grouped_matmul (8-bit)": Operator((A5,), (), _GROUPED, attribute="npu_grouped_matmul"),
}


def objection(name: str, *tensors: Tensor, **sizes: int) -> str | None:
    """Why the operator cannot take these main operands, or None if it can. Reads shapes only, never values.

    `sizes` are `groups` for the grouped operators, `ranks` for those fused with a collective, `tokens`, `top_k`, and
    `angle_samples` for rotary positions.
    """
    operator, chip = OPERATORS[name], chip_of(tensors[0].device)
    if chip not in operator.chips:
        return f"{name} does not exist on {chip}"
    if not _is_installed(operator.attribute or name):
        return f"the installed torch_npu lacks {name}"
    if operator.dtypes and (refused := [t.dtype for t in tensors if t.dtype not in operator.dtypes]):
        return f"{name} does not take {refused[0]}"
    call = SimpleNamespace(chip=chip, tensors=tensors, first=tensors[0], **sizes)
    return next((f"{name} needs {need}" for need, is_met in operator.limits.items() if not is_met(call)), None)


@cache
def chip_of(device: torch.device) -> str:
    """One of A2, A3 and A5, or else the device's own name."""
    import torch_npu

    name: str = torch_npu.npu.get_device_name(device)
    return next((chip for prefix, chip in _CHIP_OF_PREFIX.items() if name.startswith(prefix)), name)


def _is_installed(attribute: str) -> bool:
    import torch_npu

    return hasattr(torch_npu, attribute)


def _inner_axis(tensor: Tensor) -> int:
    transposed = tensor.dim() > 1 and tensor.stride(-2) == 1 and tensor.stride(-1) != 1
    return tensor.shape[-2 if transposed else -1]
