"""The lossless codec: docs/compression-format.md on any device, or the vendor's own on Ascend."""

from mindspeed_npu.backends.codec import portable
from mindspeed_npu.backends.dispatch import Kernel

encode = Kernel(portable.encode)
decode = Kernel(portable.decode)
