"""The flags of attention and of the small fusions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, switch

if TYPE_CHECKING:
    from mindspeed_npu.megatron.features import Options

# Config fields that ask for another formula, with the value at which they do not.
_NEUTRAL = {
    "context_parallel_size": 1,
    "softmax_type": "vanilla",
    "multi_latent_attention": False,
    "qk_clip": False,
    "log_max_attention_logit": False,
}


@dataclass(frozen=True, kw_only=True)
class AttentionFlags(FlagGroup):
    use_flash_attn: bool = switch("compute attention without keeping its scores", Effect.ROUNDS)
    use_fused_swiglu: bool = switch("compute the SwiGLU of Megatron's own MLPs in one kernel", Effect.ROUNDS)
    use_fused_rotary_pos_emb: bool = switch("apply rotary positions in one kernel", Effect.ROUNDS)

    @staticmethod
    def model_problems(options: "Options", config: Any) -> Iterator[str]:
        refused = [
            f"{spell(name)} = {found!r}"
            for name, neutral in _NEUTRAL.items()
            if (found := getattr(config, name, neutral)) != neutral
        ]
        if config.window_size and min(config.window_size) < 0:
            refused.append(f"a negative {spell('window_size')}")
        if options.use_flash_attn and refused:
            yield f"{spell('use_flash_attn')} cannot be combined with {', or '.join(refused)}"
