"""Kernels of the experts: grouped matmuls, and the activation times the routing probability."""

from mindspeed_npu.backends.dispatch import Kernel
from mindspeed_npu.backends.experts import portable, portable_exchange
from mindspeed_npu.backends.experts.groups import Groups
from mindspeed_npu.backends.experts.portable import ACTIVATIONS, GATED
from mindspeed_npu.backends.experts.portable_exchange import Exchange

__all__ = [
    "ACTIVATIONS",
    "GATED",
    "Exchange",
    "Groups",
    "accumulate_wgrad",
    "activate",
    "activate_backward",
    "exchange_matmul",
    "matmul",
    "matmul_exchange",
    "wgrad",
]

matmul = Kernel(portable.matmul)
wgrad = Kernel(portable.wgrad)
accumulate_wgrad = Kernel(portable.accumulate_wgrad, vendor_first=True)
activate = Kernel(portable.activate)
activate_backward = Kernel(portable.activate_backward)
exchange_matmul = Kernel(portable_exchange.exchange_matmul)
matmul_exchange = Kernel(portable_exchange.matmul_exchange)
