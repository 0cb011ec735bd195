"""The calls that CANN runs on the AI CPU, a card's slow scalar processors, for want of a kernel for the vector cores.

The facts are from the op_api sources of CANN's ops-math (c419332, August 2026). They cover elementwise operators,
casts, scans and sorts in the dtypes below. Indexing, and the casts that an operator makes inside, are not covered.
"""

from typing import Any

import torch
from torch import Tensor

_BOOL, _UINT8, _INT8, _INT16 = {torch.bool}, {torch.uint8}, {torch.int8}, {torch.int16}
_INT32, _INT64 = {torch.int32}, {torch.int64}
_BYTES = _UINT8 | _INT8
_INTEGERS = _BYTES | _INT16 | _INT32 | _INT64
_ALL = _INTEGERS | _BOOL | {torch.float16, torch.bfloat16, torch.float32}
_NONE: set[torch.dtype] = set()

_COMPARISONS = "eq ne gt ge lt le"
# Operators, their slow dtypes on the A2 and A3, and those on the 950.
_ROWS = (
    (f"add sub rsub floor_divide where zero {_COMPARISONS}", _INT16, _INT16),
    ("mul", _INT16, _NONE),
    ("neg fill", _UINT8 | _INT16, _UINT8 | _INT16),
    ("abs", _BYTES | _INT16, _UINT8),
    ("sign", _BYTES | _INT16 | _INT64, _BYTES | _INT16),
    ("maximum minimum", _UINT8 | _INT16, _INT16),
    ("masked_fill", _UINT8 | _INT16 | _INT64, _UINT8 | _INT16),
    ("bitwise_and", _BYTES, _BYTES),
    ("bitwise_or bitwise_xor", _BYTES, _NONE),
    ("bitwise_not", _BYTES | _INT32 | _INT64, _NONE),
    ("bitwise_left_shift", _INTEGERS, _INTEGERS),
    ("bitwise_right_shift sort argsort topk bincount", _INTEGERS, _NONE),
    ("cumsum", _BYTES | _INT16 | _INT64, _INT16),
    ("searchsorted bucketize cummax cumprod", _ALL, _ALL),
)
_SLOW = {name: (before, on_950) for names, before, on_950 in _ROWS for name in names.split()}
# On the A2 and A3.
_SLOW_CASTS = {
    *((torch.bool, torch.int16), (torch.int16, torch.bool), (torch.uint8, torch.bool)),
    *((torch.bfloat16, torch.int16), (torch.int16, torch.bfloat16)),
}
_CASTS = ("copy_", "_to_copy", "npu_dtype_cast", "_npu_dtype_cast")
_BY_OPERAND = ("sort", "argsort", "topk", "bincount", "searchsorted", "bucketize", "cummax")
_ALIASES = {
    **{f"__{kind}{name}__": f"bitwise_{name}" for name in ("and", "or", "xor") for kind in ("", "i")},
    **{f"__{kind}{side[0]}shift__": f"bitwise_{side}_shift" for side in ("left", "right") for kind in ("", "i")},
    "zeros": "zero",
}


def _row_name(operator: str) -> str:
    return _ALIASES.get(operator, operator.removesuffix("_"))


def is_listed(operator: str) -> bool:
    return operator in _CASTS or _row_name(operator) in _SLOW


def slow_case(operator: str, args: tuple[Any, ...], result: Any, chip: str | None) -> str | None:
    """Names the dtypes for which this call of a listed operator runs on the AI CPU, if it does."""
    result = result[0] if isinstance(result, tuple) else result
    if not result.numel() or result.is_cpu:
        return None
    if operator in _CASTS:
        source = args[operator == "copy_"]
        is_on_device = isinstance(source, Tensor) and not source.is_cpu
        is_slow = chip != "950" and is_on_device and (source.dtype, result.dtype) in _SLOW_CASTS
        return f"{_short(source.dtype)} to {_short(result.dtype)}" if is_slow else None
    name, dtype = _row_name(operator), result.dtype
    if name in _COMPARISONS.split():
        dtype = torch.result_type(*args[:2])
    elif name in _BY_OPERAND:
        dtype = args[0].dtype
    return _short(dtype) if dtype in _SLOW[name][chip == "950"] else None


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
