"""The lossless codec: docs/internals/compression-format.md on any device, or the vendor's own on Ascend."""

import torch

from mindspeed_npu.backends.codec import portable
from mindspeed_npu.backends.dispatch import Kernel

encode = Kernel(portable.encode)
decode = Kernel(portable.decode)

_PLAIN_NPU_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW


def has_plain_format(tensor: torch.Tensor) -> bool:
    """Whether the strides describe the memory. Ascend also has tiled formats, of which they know nothing."""
    return tensor.device.type != "npu" or torch.ops.npu.get_npu_format(tensor) in _PLAIN_NPU_FORMATS
