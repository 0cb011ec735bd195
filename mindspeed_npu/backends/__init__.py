"""The kernel interface. The tensor's device picks the backend, and every choice is recorded.

Each folder here is one family of kernels:

    __init__.py   the interface: `name = Kernel(portable.name)`
    portable.py   torch operators, for any device; its signatures and docstrings are the contract
    cpu.py        compiled kernels, under the same names
    ascend.py     the vendor's operators, under the same names
    cuda.py       torch's own fused operators, under the same names
    triton.py     launches triton_kernels.py through triton_runtime/, on the devices that triton_switch.py names

A device module may leave a kernel out, or mark with `@unless` the cases that it cannot take.
"""

from mindspeed_npu.backends.dispatch import Kernel, KernelUse, kernel_usage, portable_only, unless

__all__ = ["Kernel", "KernelUse", "kernel_usage", "portable_only", "unless"]
