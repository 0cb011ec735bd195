"""What the flags of the architecture do, and what Megatron's latent attention and MTP need to be right here."""

import inspect
from collections.abc import Iterator

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.models import biases, checkpoints, latent_attention, mtp, rotary
from mindspeed_npu.megatron.models.latent_attention import adapt_submodules
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.layers import GPT, Layer
from mindspeed_npu.megatron.versions import models as by_release

__all__ = ["adapt_layer", "adapt_submodules", "loop_patches", "patches"]


def patches() -> list[Patch]:
    gpt = wrap(
        "megatron.core.models.gpt.gpt_model:GPTModel",
        "__init__",
        building_model,
        "scales the rotary positions, adds the output layer's bias and adapts multi-token prediction",
    )
    return [*by_release.patches(mtp.rolling), *rotary.patches(), *latent_attention.patches(), gpt]


def loop_patches() -> Iterator[Patch]:
    return by_release.loop_patches()


def adapt_layer(layer: Layer, options: Options) -> None:
    """Gives latent attention its gradient hooks and rotary frequencies, and adds the bias of `--add-dense-bias`."""
    if latent_attention.is_latent(layer.self_attention):
        latent_attention.adapt(layer.self_attention)
        rotary.adapt_latent(layer.self_attention, options)
        if options.mindspeed_llm_spec:
            checkpoints.adapt_latent(layer.self_attention)
    if options.add_dense_bias and hasattr(layer.self_attention, "linear_proj"):
        biases.add_to_row(layer.self_attention.linear_proj)


def building_model(init: Function) -> Function:
    def build(model: GPT, *args: object, **kwargs: object) -> None:
        call = inspect.signature(init).bind(model, *args, **kwargs)
        call.apply_defaults()
        options, config = active.options(), call.arguments["config"]
        # On every stage, and before the first collective.
        rotary.check_model(call.arguments, options)
        mtp.check_model(config, options)
        init(model, *args, **kwargs)
        if not config.multi_latent_attention:
            rotary.adapt_model(model, call.arguments["rotary_base"], options)
        if options.add_output_layer_bias and model.post_process:
            biases.add_to_column(model.output_layer)
        if model.mtp_process:
            mtp.adapt(model, options)
            if options.predicts_as_mindspeed_llm():
                checkpoints.adapt_mtp(model)

    return build
