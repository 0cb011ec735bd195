"""RMSNorm and LayerNorm, forward and backward."""

from mindspeed_npu.backends import Kernel
from mindspeed_npu.backends.norm import portable

forward = Kernel(portable.forward)
backward = Kernel(portable.backward)
