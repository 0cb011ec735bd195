"""The reference itself in a wider dtype: each result and each gradient is rounded once."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from mindspeed_ref.attention.checks import check_attend, check_rotate, check_swiglu
from mindspeed_ref.experts.checks import check_arguments as check_grouped_mlp
from mindspeed_ref.layernorm_linear.checks import check_arguments as check_norm_linear

_CHECKS: dict[str, Callable[..., None]] = {
    "attend": check_attend,
    "rotate": check_rotate,
    "swiglu": check_swiglu,
    "grouped_mlp": check_grouped_mlp,
    "norm_linear": check_norm_linear,
}


def rounded_once(formula: Callable[..., Tensor], wide: torch.dtype) -> Callable[..., Tensor]:
    """The result has the first argument's dtype, under autocast too."""
    check, parameters = _CHECKS[formula.__name__], signature(formula)
    checked = list(signature(check).parameters)

    @wraps(formula)
    def operator(*arguments: Any, **keywords: Any) -> Tensor:
        call = parameters.bind(*arguments, **keywords)
        call.apply_defaults()
        # Widening would hide a wrong dtype.
        check(*(call.arguments[name] for name in checked))
        first = next(iter(call.arguments.values()))
        widened = {
            name: value.to(wide) if isinstance(value, Tensor) and value.is_floating_point() else value
            for name, value in call.arguments.items()
        }
        with torch.autocast(first.device.type, enabled=False):
            return formula(**widened).to(first.dtype)

    return operator
