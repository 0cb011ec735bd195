"""Kernels of the experts: grouped matmuls, and the activation times the routing probability."""

from mindspeed_npu.backends.dispatch import Kernel
from mindspeed_npu.backends.experts import portable
from mindspeed_npu.backends.experts.groups import Groups
from mindspeed_npu.backends.experts.portable import ACTIVATIONS, GATED

__all__ = ["ACTIVATIONS", "GATED", "Groups", "accumulate_wgrad", "activate", "activate_backward", "matmul", "wgrad"]

matmul = Kernel(portable.matmul)
wgrad = Kernel(portable.wgrad)
accumulate_wgrad = Kernel(portable.accumulate_wgrad)
activate = Kernel(portable.activate)
activate_backward = Kernel(portable.activate_backward)
