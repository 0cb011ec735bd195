"""Where features enter Megatron. Each seam wraps a constructor, so the order of imports does not matter.

A seam reads the options while an object is built and never afterwards, so built objects keep theirs.
"""

import inspect
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from mindspeed_npu.megatron import fp8
from mindspeed_npu.megatron.options import Options, spell
from mindspeed_npu.megatron.param_sync import split_param_sync

Function = Callable[..., Any]

options = Options()

# A feature's module is loaded and called only when one of these flags is on.
_FLAGS_OF = {
    "experts": ("moe_grouped_gemm", "moe_permutation_async_comm", "prof_file"),
    "layernorm_linear": ("fused_norm_linear", "use_fused_rmsnorm"),
    "recompute": ("recompute_activation_function", "recompute_norm"),
    "compression": ("compress_activation",),
    "optimizer": ("reuse_fp32_param", "compress_optimizer", "disable_gloo_group", "import_mindspeed_checkpoint"),
}


def check_present(wanted: Options) -> None:
    """Refuses a flag that would have no effect because its module is missing."""
    for feature, flags in _FLAGS_OF.items():
        for flag in flags:
            if getattr(wanted, flag) and not find_spec(f"{__package__}.{feature}"):
                raise ImportError(f"{spell(flag)} needs {__package__}.{feature}, which is not installed")


def _active(wanted: Options, *features: str) -> Iterator[ModuleType]:
    for feature in features:
        if any(getattr(wanted, flag) for flag in _FLAGS_OF[feature]):
            yield import_module(f"{__package__}.{feature}")


def building_layer(init: Function) -> Function:
    def build(layer: Any, config: Any, submodules: Any, *args: Any, **kwargs: Any) -> None:
        options.check_layer_count(config.num_layers)
        wanted = fp8.with_implied(options, config)
        for feature in _active(wanted, "layernorm_linear"):
            submodules = feature.adapt_submodules(submodules, config, wanted)
        init(layer, config, submodules, *args, **kwargs)
        for feature in (fp8, *_active(wanted, "layernorm_linear", "recompute", "compression")):
            feature.adapt_layer(layer, wanted)

    return build


def building_norm(new: Function) -> Function:
    def build(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        if options.use_fused_rmsnorm and config.normalization == "RMSNorm":
            return next(_active(options, "layernorm_linear")).FusedRMSNorm(config, *args, **kwargs)
        return new(cls, config, *args, **kwargs)

    return build


def building_moe_layer(init: Function) -> Function:
    def build(layer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        _rename_dispatcher(config)  # The config may be older than `enable()`.
        if experts := next(_active(options, "experts"), None):
            experts.build_moe_layer(init, options, layer, config, *args, **kwargs)
        else:
            import_module(f"{__package__}.experts").check_stock_spec(args[0] if args else kwargs["submodules"])
            init(layer, config, *args, **kwargs)

    return build


def building_optimizer(init: Function) -> Function:
    def build(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        for feature in _active(options, "optimizer"):
            feature.adapt_optimizer(optimizer, options)

    return build


def chaining_optimizers(init: Function) -> Function:
    def build(chain: Any, *args: Any, **kwargs: Any) -> None:
        init(chain, *args, **kwargs)
        for feature in _active(options, "optimizer"):
            feature.adapt_optimizer(chain, options)
        if options.split_param_sync:
            split_param_sync(chain)

    return build


def building_config(post_init: Function) -> Function:
    def build(config: Any) -> None:
        _rename_dispatcher(config)
        # This takes config.fp8 away from TransformerEngine, and refuses a bad recipe.
        fp8.recipe_of(config, options)
        post_init(config)

    return build


def building_groups(initialize_model_parallel: Function) -> Function:
    def build(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(initialize_model_parallel).bind(*args, **kwargs)
        if options.disable_gloo_group:
            call.arguments["create_gloo_process_groups"] = False
        initialize_model_parallel(*call.args, **call.kwargs)

    return build


def choosing_optimizer_groups(setup: Function) -> Function:
    def choose(pg_collection: Any, model_chunks: Any, use_gloo_process_groups: bool = True) -> Any:
        return setup(pg_collection, model_chunks, use_gloo_process_groups and not options.disable_gloo_group)

    return choose


def _rename_dispatcher(config: Any) -> None:
    if config.moe_token_dispatcher_type == "alltoall_seq":
        config.moe_token_dispatcher_type = "alltoall"
