"""Kernels on fp32 masters that are stored as a bf16 weight, a low half and a carry bit."""

from mindspeed_npu.backends.dispatch import Kernel
from mindspeed_npu.backends.masters import portable
from mindspeed_npu.backends.masters.portable import CARRIES_PER_WORD, AdamWStep

split = Kernel(portable.split)
merge = Kernel(portable.merge)
adamw = Kernel(portable.adamw)

__all__ = ["CARRIES_PER_WORD", "AdamWStep", "adamw", "merge", "split"]
