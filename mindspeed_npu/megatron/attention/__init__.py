"""Flash attention, packed sequences, sliding windows and the small fusions, in Megatron's attention and MLP."""

import logging
from functools import cache

from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.attention import core, fusions
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import refuse, spell
from mindspeed_npu.megatron.flags.attention import AttentionFlags, window_of
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.protocols.layers import MLP, Attention, Layer

_ATTENTION = "megatron.core.transformer.attention:Attention"
_LATENT_ATTENTION = "megatron.core.transformer.multi_latent_attention:MultiLatentAttention"
_CORE = "megatron.core.transformer.dot_product_attention:DotProductAttention"
_ROTARY = "megatron.core.models.common.embeddings.rope_utils"
_MLP = "megatron.core.transformer.mlp:MLP"


def patches() -> list[Patch]:
    return [
        wrap(_CORE, "__init__", core.building, "selects flash attention and the window, and takes MLA's head widths"),
        wrap(_CORE, "forward", core.attending, "flash attention, and masks for packed sequences and windows"),
        wrap(_ATTENTION, "__init__", building_attention, "checks the core attention, and selects fused rotary"),
        *(
            wrap(owner, "forward", fusions.marking_rotary, "the rotary function sees no module")
            for owner in (_ATTENTION, _LATENT_ATTENTION)
        ),
        wrap(
            "megatron.core.tensor_parallel.random:CheckpointWithoutOutput",
            "checkpoint",
            fusions.keeping_mark,
            "MLA reruns its rotary positions outside its forward",
        ),
        wrap(_ROTARY, "_apply_rotary_pos_emb_bshd", fusions.fusing_rotary, "only TransformerEngine fuses it"),
        wrap(_ROTARY, "_apply_rotary_pos_emb_thd", dropping_sample_axis, "the MLA of 0.12 passes one axis too many"),
        wrap(_MLP, "__init__", building_mlp, "selects the fused SwiGLU"),
        wrap(_MLP, "forward", fusions.fusing_swiglu, "Megatron fuses it only through torch.compile"),
    ]


def adapt_layer(layer: Layer, options: Options) -> None:
    """Sets the window: 0.12 numbers an attention within its pipeline stage, and only the layer within the model."""
    core_attention = getattr(layer.self_attention, "core_attention", None)
    if hasattr(core_attention, "window"):
        layer.self_attention.core_attention.window = window_of(options, layer.config, layer.layer_number)


def building_attention(init: Function) -> Function:
    def build(attention: Attention, config: Config, *args: object, **kwargs: object) -> None:
        options = active.options()
        refuse(AttentionFlags.model_problems(options, config))
        init(attention, config, *args, **kwargs)
        attention.fuses_rotary = options.use_fused_rotary_pos_emb
        if not isinstance(attention.core_attention, DotProductAttention):
            foreign = type(attention.core_attention).__name__
            refuse(
                f"{spell(name)} needs Megatron's DotProductAttention, and the spec has {foreign}"
                for name in ("sliding_window", "interleave_sliding_window")
                if getattr(options, name)
            )
            if options.use_flash_attn:
                _warn_foreign(foreign)

    return build


def dropping_sample_axis(rotate_packed: Function) -> Function:
    def call(t: Tensor, *args: object, **kwargs: object) -> object:
        if t.dim() == 4 and t.shape[1] == 1:
            return rotate_packed(t[:, 0], *args, **kwargs)[:, None]
        return rotate_packed(t, *args, **kwargs)

    return call


def building_mlp(init: Function) -> Function:
    def build(mlp: MLP, *args: object, **kwargs: object) -> None:
        init(mlp, *args, **kwargs)
        mlp.fuses_swiglu = active.options().use_fused_swiglu and fusions.has_plain_swiglu(mlp.config)

    return build


@cache
def _warn_foreign(name: str) -> None:
    message = "%s leaves the spec's own core attention, %s, as it is"
    logging.getLogger("mindspeed_npu").warning(message, spell("use_flash_attn"), name)
