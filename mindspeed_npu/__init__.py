"""Each feature made fast and small. The import changes nothing, and needs neither Megatron nor torch_npu.

Names load when first used, so that flags can be read and checked without the seconds that torch takes.
"""

import importlib.util
import typing

from mindspeed_npu.megatron import add_arguments, disable, enable

if typing.TYPE_CHECKING:
    from mindspeed_npu.attention import attend, rotate, swiglu
    from mindspeed_npu.compression import Compressed, compress, compress_activations, decompress
    from mindspeed_npu.experts import grouped_mlp, moe_block
    from mindspeed_npu.layernorm_linear import norm_linear
    from mindspeed_npu.master_weights import MasterAdamW, merge_master, split_master
    from mindspeed_npu.observers import observe
    from mindspeed_npu.param_sync import sync_params
    from mindspeed_npu.recompute import CheckpointWithoutOutput

__all__ = [
    "CheckpointWithoutOutput",
    "Compressed",
    "MasterAdamW",
    "add_arguments",
    "attend",
    "compress",
    "compress_activations",
    "decompress",
    "disable",
    "enable",
    "grouped_mlp",
    "merge_master",
    "moe_block",
    "norm_linear",
    "observe",
    "rotate",
    "split_master",
    "swiglu",
    "sync_params",
]
_NAMES_IN = {
    "attention": ("attend", "rotate", "swiglu"),
    "compression": ("Compressed", "compress", "compress_activations", "decompress"),
    "experts": ("grouped_mlp", "moe_block"),
    "layernorm_linear": ("norm_linear",),
    "master_weights": ("MasterAdamW", "merge_master", "split_master"),
    "observers": ("observe",),
    "param_sync": ("sync_params",),
    "recompute": ("CheckpointWithoutOutput",),
}


def __getattr__(name: str) -> object:
    for module, names in _NAMES_IN.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), name))
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
