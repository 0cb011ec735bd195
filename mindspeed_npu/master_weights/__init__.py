"""fp32 masters stored as their bf16 weight and 17 more bits."""

from mindspeed_npu.master_weights.adamw import MasterAdamW
from mindspeed_npu.master_weights.split import merge_master, split_master

__all__ = ["MasterAdamW", "merge_master", "split_master"]
