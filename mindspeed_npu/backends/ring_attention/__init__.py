"""Kernels of ring attention: attention over one block of keys, with what is needed to merge it with other blocks."""

from mindspeed_npu.backends.dispatch import Kernel
from mindspeed_npu.backends.ring_attention import portable

attend_block = Kernel(portable.attend_block)
attend_block_backward = Kernel(portable.attend_block_backward)
