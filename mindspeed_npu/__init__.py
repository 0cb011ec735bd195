"""Each feature made fast and small. The import changes nothing, and needs neither Megatron nor torch_npu."""

from mindspeed_npu.compression import Compressed, compress, compress_activations, decompress
from mindspeed_npu.experts import grouped_mlp
from mindspeed_npu.layernorm_linear import norm_linear
from mindspeed_npu.master_weights import MasterAdamW, merge_master, split_master
from mindspeed_npu.megatron import add_arguments, disable, enable
from mindspeed_npu.observers import observe
from mindspeed_npu.param_sync import sync_params
from mindspeed_npu.recompute import CheckpointWithoutOutput

__all__ = [
    "CheckpointWithoutOutput",
    "Compressed",
    "MasterAdamW",
    "add_arguments",
    "compress",
    "compress_activations",
    "decompress",
    "disable",
    "enable",
    "grouped_mlp",
    "merge_master",
    "norm_linear",
    "observe",
    "split_master",
    "sync_params",
]
