"""Turns the 8-bit flags, ours or the config's, into factories for the two layers, without TransformerEngine."""

import logging
from dataclasses import fields, replace
from functools import cache
from importlib.util import find_spec
from typing import Any

from mindspeed_npu.fp8 import Fp8DenseFactory, Fp8GroupedFactory, Recipe
from mindspeed_npu.fp8.delayed import AmaxHistory
from mindspeed_npu.matmuls import DenseFactory, GroupedFactory, replayable
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import spell
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import Layer, MegatronModule, TorchModule
from mindspeed_npu.megatron.protocols.optimizers import DDP

_ONLY_IN_TRANSFORMER_ENGINE = ("fp8_param", "fp8_dot_product_attention", "fp8_multi_head_attention", "fp4")


class _ClaimedFormat(str):
    """A `config.fp8` that still names its format, through any copy of the config, but is false.

    In some twenty places, which differ by version, Megatron takes `if config.fp8` to mean "call TransformerEngine".
    """

    def __bool__(self) -> bool:
        return False


def patches() -> list[Patch]:
    function = "megatron.core.tensor_parallel.random:CheckpointFunction"
    return [
        wrap(function, "forward", replaying_scales, "a rerun must see the 8-bit scales of its first run"),
        wrap(
            "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel",
            "finish_grad_sync",
            sharing_histories,
            "under tp_only_amax_red each replica has its own amax history, and only one replica saves",
        ),
    ]


def recipe_of(config: Config, options: Options) -> Recipe | None:
    """The recipe that is asked for, if any. An option outranks the config's field of the same name.

    This also claims `config.fp8`, unless TransformerEngine is installed and our own flag is not given.
    """
    if config.fp8 and (options.fp8_format or not find_spec("transformer_engine")):
        config.fp8 = _ClaimedFormat(config.fp8)
    claimed = str(config.fp8) if isinstance(config.fp8, _ClaimedFormat) else None
    if not (format := options.fp8_format or claimed):
        return None
    for name in _ONLY_IN_TRANSFORMER_ENGINE:
        if getattr(config, name, None):
            raise ValueError(
                f"{spell('fp8_format')} cannot be combined with {spell(name)}, which needs TransformerEngine"
            )
    settings = {field.name: _setting(f"fp8_{field.name}", config, options) for field in fields(Recipe)[1:]}
    # A config that is silent about 8 bits still says "delayed", by default.
    if format == "hif8" and not claimed and options.fp8_recipe is None and settings["recipe"] == "delayed":
        settings["recipe"] = "tensorwise"
    return Recipe(format, **settings)


def with_implied(options: Options, config: Config) -> Options:
    """The options that a layer is built with: 8-bit floats need our norm + linear."""
    return options if recipe_of(config, options) is None else replace(options, fused_norm_linear=True)


def dense_factory(config: Config, options: Options, plain: DenseFactory) -> DenseFactory:
    """The factory for a norm + linear layer: `plain`, unless 8-bit floats are asked for."""
    if (recipe := _recipe_of_our_layer(config, options)) is None:
        return plain
    return Fp8DenseFactory(recipe, _amax_group(config), None if config.fp8_wgrad else plain)


def grouped_factory(config: Config, options: Options, plain: GroupedFactory) -> GroupedFactory:
    """The factory for one projection of the grouped experts: `plain`, unless 8-bit floats are asked for."""
    if (recipe := _recipe_of_our_layer(config, options)) is None or not options.use_gmm_fp8 or options.moe_bmm_mc2:
        return plain
    return Fp8GroupedFactory(recipe, _amax_group(config), None if config.fp8_wgrad else plain)


def adapt_layer(layer: Layer, options: Options) -> None:
    """Replaces the `forward` of sequential experts' linears, or returns the layer to 16 bits if the config asks."""
    config = layer.config
    if (recipe := recipe_of(config, options)) is None:
        return
    if config.first_last_layers_bf16 and not (
        config.num_layers_at_start_in_bf16 < layer.layer_number <= config.num_layers - config.num_layers_at_end_in_bf16
    ):
        _make_plain(layer)
        return
    if config.tp_only_amax_red:
        from megatron.core import parallel_state

        if parallel_state.model_parallel_is_initialized() and parallel_state.get_data_parallel_world_size() > 1:
            for history in _histories(layer):
                history.replicas = parallel_state.get_data_parallel_group()
    experts = getattr(layer.mlp, "experts", None)
    if experts is not None and options.use_gmm_fp8:
        _quantize_sequential(experts, recipe)
        if not _is_quantized(experts):
            cause = f"under {spell('moe_bmm_mc2')}" if options.moe_bmm_mc2 else f"without {spell('moe_grouped_gemm')}"
            _warn_once(f"{spell('fp8_format')} leaves the experts unquantized {cause}")
    for block in (layer.self_attention, layer.mlp) if experts is None else (layer.self_attention,):
        if next(block.parameters(), None) is not None and not _is_quantized(block):
            _warn_once(f"{spell('fp8_format')} finds no norm + linear to quantize in {type(block).__name__}")


def replaying_scales(forward: Function) -> Function:
    """Wraps the forward of Megatron's checkpoint function, whose first argument is what it will rerun."""
    return lambda ctx, run_function, *args: forward(ctx, replayable(run_function), *args)


def sharing_histories(finish_grad_sync: Function) -> Function:
    """All replicas come here once a step, however many calls each has made."""

    def finish(chunk: DDP, *args: object, **kwargs: object) -> None:
        finish_grad_sync(chunk, *args, **kwargs)
        if chunk.config.tp_only_amax_red and (apart := [each for each in _histories(chunk) if each.replicas]):
            AmaxHistory.share(apart, next(chunk.parameters()).device)

    return finish


def _histories(module: TorchModule) -> list[AmaxHistory]:
    factories = (each for each in module.modules() if isinstance(each, Fp8DenseFactory | Fp8GroupedFactory))
    return [history for factory in factories for history in factory.histories()]


def _recipe_of_our_layer(config: Config, options: Options) -> Recipe | None:
    recipe = recipe_of(config, options)
    if config.fp8:
        _warn_once(
            f"config.fp8 is left to TransformerEngine, so mindspeed_npu's layers stay unquantized: "
            f"give {spell('fp8_format')} to mindspeed_npu too"
        )
    return recipe


def _setting(name: str, config: Config, options: Options) -> Any:
    value = getattr(config if getattr(options, name) is None else options, name)
    # Megatron's recipe may be a member of an enum.
    return getattr(value, "value", value)


def _amax_group(config: Config) -> Any:
    """All ranks that run this layer: TP x CP x DP, which also spans its experts. Or TP x CP, if the config says so."""
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        return None
    return parallel_state.get_amax_reduction_group(with_context_parallel=True, tp_only_amax_red=config.tp_only_amax_red)


def _quantize_sequential(experts: MegatronModule, recipe: Recipe) -> None:
    from mindspeed_npu.layernorm_linear.plan import PlainMatmuls
    from mindspeed_npu.megatron.fp8.sequential import quantize_linears

    # A history for each expert would cost six all-reduces an expert, and say little about its next few tokens.
    current = Recipe(recipe.format, "tensorwise") if recipe.recipe == "delayed" else recipe
    quantize_linears(
        experts, lambda: Fp8DenseFactory(current, None, None if experts.config.fp8_wgrad else PlainMatmuls)
    )


def _is_quantized(block: TorchModule) -> bool:
    return any(isinstance(module, Fp8DenseFactory | Fp8GroupedFactory) for module in block.modules())


def _make_plain(layer: TorchModule) -> None:
    from mindspeed_npu.experts.linear import PlainMatmuls as PlainGrouped
    from mindspeed_npu.layernorm_linear.plan import PlainMatmuls as PlainDense

    for module in list(layer.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, Fp8DenseFactory | Fp8GroupedFactory):
                delattr(module, name)
                setattr(module, name, PlainDense if isinstance(child, Fp8DenseFactory) else PlainGrouped)


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("mindspeed_npu").warning(message)
