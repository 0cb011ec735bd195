"""Each feature as a plain formula, in torch alone."""

from mindspeed_ref.attention import attend, rotate, swiglu
from mindspeed_ref.compression import Compressed, compress, compress_activations, decompress
from mindspeed_ref.experts import grouped_mlp, moe_block
from mindspeed_ref.layernorm_linear import norm_linear
from mindspeed_ref.master_weights import MasterAdamW, merge_master, split_master
from mindspeed_ref.param_sync import sync_params
from mindspeed_ref.recompute import CheckpointWithoutOutput

__all__ = [
    "CheckpointWithoutOutput",
    "Compressed",
    "MasterAdamW",
    "attend",
    "compress",
    "compress_activations",
    "decompress",
    "grouped_mlp",
    "merge_master",
    "moe_block",
    "norm_linear",
    "rotate",
    "split_master",
    "swiglu",
    "sync_params",
]
