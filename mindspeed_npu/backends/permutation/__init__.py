"""Kernels that bring tokens to their experts and back."""

from mindspeed_npu.backends.dispatch import Kernel
from mindspeed_npu.backends.permutation import portable
from mindspeed_npu.backends.permutation.layout import Permutation, Routing

__all__ = ["Permutation", "Routing", "combine", "gather", "sort", "unsort"]

sort = Kernel(portable.sort)
unsort = Kernel(portable.unsort)
gather = Kernel(portable.gather, vendor_first=True)
combine = Kernel(portable.combine, vendor_first=True)
