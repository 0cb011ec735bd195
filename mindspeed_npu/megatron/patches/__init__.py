"""Changes to Megatron and torch that can be undone. `table` gathers every row, those of the features included."""

from mindspeed_npu.megatron.patches.patching import Patch, add, assign, instead, require, wrap, wrap_in_loop

__all__ = ["Patch", "add", "assign", "instead", "require", "wrap", "wrap_in_loop"]
