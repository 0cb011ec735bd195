"""The lossless codec: the stored format on the CPU, the vendor's own where Ascend has it, and else tiles.py."""

import torch

from mindspeed_npu.backends.codec import portable
from mindspeed_npu.backends.dispatch import Kernel

encode = Kernel(portable.encode, vendor_first=True)
decode = Kernel(portable.decode)

_PLAIN_NPU_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW


def is_a_chain(values: torch.Tensor) -> bool:
    """For an accelerator: whether coding these values takes dozens of launches, however few they are."""
    return encode.backend_for(values) == "portable"


def has_plain_format(tensor: torch.Tensor) -> bool:
    """Whether the strides describe the memory. Ascend also has tiled formats, of which they know nothing."""
    return tensor.device.type != "npu" or torch.ops.npu.get_npu_format(tensor) in _PLAIN_NPU_FORMATS
