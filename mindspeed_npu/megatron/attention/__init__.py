"""Flash attention and the small fusions in Megatron's attention and MLP."""

from collections.abc import Callable
from typing import Any

from mindspeed_npu.megatron.attention import flash, fusions
from mindspeed_npu.megatron.flags import refuse
from mindspeed_npu.megatron.flags.attention import AttentionFlags
from mindspeed_npu.megatron.patches import Patch, active, wrap

Function = Callable[..., Any]

_ATTENTION = "megatron.core.transformer.attention"
_MLP = "megatron.core.transformer.mlp:MLP"


def patches() -> list[Patch]:
    return [
        wrap(f"{_ATTENTION}:Attention", "__init__", building_attention, "selects flash attention and fused rotary"),
        wrap(f"{_ATTENTION}:Attention", "forward", fusions.marking_rotary, "the rotary function sees no module"),
        wrap(_ATTENTION, "apply_rotary_pos_emb", fusions.fusing_rotary, "Megatron fuses it only in TransformerEngine"),
        wrap(_MLP, "__init__", building_mlp, "selects the fused SwiGLU"),
        wrap(_MLP, "forward", fusions.fusing_swiglu, "Megatron fuses it only through torch.compile"),
    ]


def building_attention(init: Function) -> Function:
    def build(attention: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        options = active.options()
        refuse(AttentionFlags.model_problems(options, config))
        init(attention, config, *args, **kwargs)
        if options.use_flash_attn:
            flash.adapt(attention.core_attention)
        attention.fuses_rotary = options.use_fused_rotary_pos_emb

    return build


def building_mlp(init: Function) -> Function:
    def build(mlp: Any, *args: Any, **kwargs: Any) -> None:
        init(mlp, *args, **kwargs)
        mlp.fuses_swiglu = active.options().use_fused_swiglu and fusions.has_plain_swiglu(mlp.config)

    return build
