"""Where the flags of attention and of the small fusions enter. As in `seams`, options are read only while building."""

from collections.abc import Callable
from typing import Any

from mindspeed_npu.megatron import fusions, seams

Function = Callable[..., Any]


def building_attention(init: Function) -> Function:
    def build(attention: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        # Imported late, since it imports Megatron.
        from mindspeed_npu.megatron import attention as flash

        if seams.options.use_flash_attn:
            flash.check_config(config)
        init(attention, config, *args, **kwargs)
        if seams.options.use_flash_attn:
            flash.adapt(attention.core_attention)
        attention.fuses_rotary = seams.options.use_fused_rotary_pos_emb

    return build


def building_mlp(init: Function) -> Function:
    def build(mlp: Any, *args: Any, **kwargs: Any) -> None:
        init(mlp, *args, **kwargs)
        mlp.fuses_swiglu = seams.options.use_fused_swiglu and fusions.has_plain_swiglu(mlp.config)

    return build
