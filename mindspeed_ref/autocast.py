"""Which dtypes may meet in one call."""

import torch
from torch import Tensor

_CAST = (torch.float16, torch.bfloat16, torch.float32)


def dtypes_that_go_with(tensor: Tensor) -> tuple[torch.dtype, ...]:
    """Its own; under autocast, as for torch's operators, all that are cast with it."""
    device = tensor.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return _CAST if casts and tensor.dtype in _CAST else (tensor.dtype,)
