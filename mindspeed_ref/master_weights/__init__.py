"""bf16 weights with fp32 masters."""

from mindspeed_ref.master_weights.adamw import MasterAdamW
from mindspeed_ref.master_weights.split import merge_master, split_master

__all__ = ["MasterAdamW", "merge_master", "split_master"]
