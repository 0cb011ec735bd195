"""RMSNorm and LayerNorm, forward and backward."""

from mindspeed_npu.backends import Kernel
from mindspeed_npu.backends.norm import portable
from mindspeed_npu.observers import backward_stage

forward = Kernel(portable.forward, vendor_first=True)
backward = backward_stage("norm.backward", portable.backward)(Kernel(portable.backward, vendor_first=True))
