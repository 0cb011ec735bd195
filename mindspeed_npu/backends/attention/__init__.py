"""Kernels of attention: the softmax over keys, and rotary positions."""

from mindspeed_npu.backends.attention import portable
from mindspeed_npu.backends.attention.sight import Sight
from mindspeed_npu.backends.dispatch import Kernel

__all__ = ["Sight", "attend", "rotate"]

attend = Kernel(portable.attend)
rotate = Kernel(portable.rotate)
