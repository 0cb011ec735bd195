"""Dense matmuls that do something more: accumulate in fp32, or overlap with a collective."""

from mindspeed_npu.backends import Kernel
from mindspeed_npu.backends.linear import portable

accumulate_wgrad = Kernel(portable.accumulate_wgrad)
all_gather_matmul = Kernel(portable.all_gather_matmul)
matmul_reduce_scatter = Kernel(portable.matmul_reduce_scatter)
