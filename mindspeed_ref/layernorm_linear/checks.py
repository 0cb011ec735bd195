"""What `norm_linear` refuses."""

import math
from numbers import Real

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_ref.autocast import dtypes_that_go_with

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_arguments(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    norm: str,
    eps: float,
    group: ProcessGroup | None,
    sequence_parallel: bool,
) -> None:
    """Raises an error that starts with the name of the first bad argument. Sends nothing to other ranks."""
    optional = {name: value for name, value in (("norm_bias", norm_bias), ("bias", bias)) if value is not None}
    tensors = {"x": x, "norm_weight": norm_weight, "weight": weight, **optional}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise ValueError(f"{name} must be dense, not {tensor.layout}")
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"{name} must be bfloat16, float16, float32 or float64, not {tensor.dtype}")
        if tensor.dtype not in dtypes_that_go_with(x) or tensor.device != x.device:
            raise ValueError(f"{name} must be {x.dtype} on {x.device} like x, not {tensor.dtype} on {tensor.device}")

    if x.dim() == 0:
        raise ValueError("x must have shape [..., in], not []")
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must have shape [out, {x.shape[-1]}] to match x, not {list(weight.shape)}")
    for name, length in (("norm_weight", x.shape[-1]), ("norm_bias", x.shape[-1]), ("bias", weight.shape[0])):
        if name in tensors and tensors[name].shape != (length,):
            raise ValueError(f"{name} must have shape [{length}], not {list(tensors[name].shape)}")

    if norm not in ("rms", "layer"):
        raise ValueError(f"norm must be 'rms' or 'layer', not {norm!r}")
    if not isinstance(eps, Real):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")
    if group is not None and not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be None or a process group that this rank is in, not {group!r}")
    if group is not None and sequence_parallel and x.dim() < 2:
        raise ValueError(f"x needs a sequence axis for sequence_parallel, but has shape {list(x.shape)}")
