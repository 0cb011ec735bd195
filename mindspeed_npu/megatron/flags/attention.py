"""The flags of attention and of the small fusions."""

from collections.abc import Iterator
from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, switch, value
from mindspeed_npu.megatron.protocols.config import Config

# Config fields that ask for another formula, with the value at which they do not.
_NEUTRAL = {
    "softmax_type": "vanilla",
    "qk_clip": False,
    "log_max_attention_logit": False,
}

# What -1 stands for in Megatron's `window_size`.
_UNLIMITED = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class AttentionFlags(FlagGroup):
    use_flash_attn: bool = switch("compute attention without keeping its scores", Effect.ROUNDS)
    use_fused_swiglu: bool = switch("compute the SwiGLU of Megatron's own MLPs in one kernel", Effect.ROUNDS)
    use_fused_rotary_pos_emb: bool = switch("apply rotary positions in one kernel", Effect.ROUNDS)
    sliding_window: int | None = value(int, "a token sees itself and this many before it", Effect.MODEL, least=1)
    interleave_sliding_window: int | None = value(
        int, "in layers 1, 3, 5 and so on, a token sees this many, itself included", Effect.MODEL, least=1
    )

    def model_problems(self, config: Config) -> Iterator[str]:
        refused = [
            f"{spell(name)} = {found!r}"
            for name, neutral in _NEUTRAL.items()
            if (found := getattr(config, name, neutral)) != neutral
        ]
        if self.use_flash_attn and refused:
            yield f"{spell('use_flash_attn')} cannot be combined with {', or '.join(refused)}"
        window = getattr(config, "window_size", None)
        if window and (len(window) != 2 or min(window) < -1):
            yield f"{spell('window_size')} must be two counts of keys, each -1 for all of them, not {window!r}"
        if self.use_fused_rotary_pos_emb and getattr(config, "mrope_section", None) and config.rotary_interleaved:
            # Megatron then gives the two features of a pair different angles.
            yield f"{spell('use_fused_rotary_pos_emb')} cannot take {spell('mrope_section')} if interleaved"


def window_of(options: AttentionFlags, config: Config, layer: int, *, is_self: bool = True) -> tuple[int, int] | None:
    """How many keys a query sees before and after its own in that layer, counted from 1. None is no limit."""
    windows = []
    # Every so many layers have no window, or a list says which have one. Megatron 0.12 lacks the field.
    skip = getattr(config, "window_attn_skip_freq", None)
    if config.window_size and (skip is None or (layer % skip if isinstance(skip, int) else skip[layer - 1])):
        windows.append([_UNLIMITED if side == -1 else side for side in config.window_size])
    if is_self and options.sliding_window:
        windows.append([options.sliding_window, 0])
    if is_self and options.interleave_sliding_window and layer % 2:
        windows.append([options.interleave_sliding_window - 1, 0])
    return (min(before for before, _ in windows), min(after for _, after in windows)) if windows else None
