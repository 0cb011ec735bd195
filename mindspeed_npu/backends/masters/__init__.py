"""Kernels on fp32 masters that are stored as a bf16 weight, a low half and a carry bit."""

from mindspeed_npu.backends.dispatch import Kernel
from mindspeed_npu.backends.masters import portable
from mindspeed_npu.backends.masters.portable import CARRIES_PER_WORD, AdamWStep
from mindspeed_npu.observers import observed

split = observed("split_master", portable.split)(Kernel(portable.split))
merge = observed("merge_master", portable.merge)(Kernel(portable.merge))
adamw = observed("adamw", portable.adamw)(Kernel(portable.adamw))

__all__ = ["CARRIES_PER_WORD", "AdamWStep", "adamw", "merge", "split"]
