"""The features inside Megatron. Nothing is imported from Megatron, and nothing changes, until `enable()`."""

from mindspeed_npu.megatron.arguments import add_arguments
from mindspeed_npu.megatron.switch import disable, enable

__all__ = ["add_arguments", "disable", "enable"]
