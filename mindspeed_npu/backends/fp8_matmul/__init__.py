"""Products of 8-bit operands. Only the Ascend 950 has them; the portable kernels simulate its numerics."""

from mindspeed_npu.backends import Kernel
from mindspeed_npu.backends.fp8_matmul import portable
from mindspeed_npu.backends.fp8_matmul.operand import Operand

matmul = Kernel(portable.matmul)
grouped_matmul = Kernel(portable.grouped_matmul)
grouped_wgrad = Kernel(portable.grouped_wgrad)

__all__ = ["Operand", "grouped_matmul", "grouped_wgrad", "matmul"]
