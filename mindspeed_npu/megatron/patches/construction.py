"""Where the table of features meets Megatron's config and layers. Constructors are wrapped, whatever the spec."""

from mindspeed_npu.megatron import active, fp8
from mindspeed_npu.megatron.features import hooks
from mindspeed_npu.megatron.flags import refuse
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import Layer
from mindspeed_npu.megatron.protocols.specs import LayerSubmodules


def patches() -> list[Patch]:
    return [
        wrap(
            "megatron.core.transformer.transformer_layer:TransformerLayer",
            "__init__",
            building_layer,
            "lets each feature check the config, and change the spec that the script passed and the built layer",
        ),
        wrap(
            "megatron.core.transformer.transformer_config:TransformerConfig",
            "__post_init__",
            building_config,
            "writes MindSpeed's flags into the config, and keeps config.fp8 from calling TransformerEngine",
        ),
    ]


def building_layer(init: Function) -> Function:
    def build(layer: Layer, config: Config, submodules: LayerSubmodules, *args: object, **kwargs: object) -> None:
        # The config may be older than `enable()`.
        active.options().apply_to(config)
        options = fp8.with_implied(active.options(), config)
        refuse(options.problems_with_model(config))
        for adapt in hooks("adapt_submodules"):
            submodules = adapt(submodules, config, options)
        init(layer, config, submodules, *args, **kwargs)
        for adapt in hooks("adapt_layer"):
            adapt(layer, options)

    return build


def building_config(post_init: Function) -> Function:
    def build(config: Config) -> None:
        active.options().apply_to(config)
        # This takes config.fp8 away from TransformerEngine, and refuses a bad recipe.
        fp8.recipe_of(config, active.options())
        post_init(config)

    return build
