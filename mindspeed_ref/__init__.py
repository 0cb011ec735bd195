"""Each feature as a plain formula, in torch alone."""

from importlib import import_module

_MODULE_OF = {
    "Compressed": "compression",
    "compress": "compression",
    "decompress": "compression",
    "compress_activations": "compression",
    "split_master": "master_weights",
    "merge_master": "master_weights",
    "MasterAdamW": "master_weights",
    "grouped_mlp": "experts",
    "norm_linear": "layernorm_linear",
    "sync_params": "param_sync",
    "CheckpointWithoutOutput": "recompute",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
