"""The flags that free an output and recompute it."""

from collections.abc import Iterator
from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, FlagGroup, beyond_last_layer, spell, switch, value
from mindspeed_npu.megatron.protocols.config import Config

# Config fields under which a layer does not call its MLP exactly once, with the value at which it does. A norm's output
# is freed when that call returns: too early if more follow, and never if there is none.
_ONE_MLP_CALL = {"mlp_chunks_for_training": 1, "overlap_moe_expert_parallel_comm": False}


@dataclass(frozen=True, kw_only=True)
class RecomputeFlags(FlagGroup):
    recompute_activation_function: bool = switch(
        "free the activation function's output and recompute it", Effect.SAME_BITS
    )
    recompute_activation_function_num_layers: int | None = value(
        int, "layers that do so (default: all)", Effect.SAME_BITS, needs=("recompute_activation_function",)
    )
    recompute_norm: bool = switch("free the norms' outputs and recompute them", Effect.SAME_BITS)
    recompute_norm_num_layers: int | None = value(
        int, "layers that do so (default: all)", Effect.SAME_BITS, needs=("recompute_norm",)
    )
    enable_recompute_layers_per_pp_rank: bool = switch(
        "count recomputed layers per pipeline rank, not per chunk", Effect.SAME_BITS
    )

    def model_problems(self, config: Config) -> Iterator[str]:
        for name in ("recompute_activation_function_num_layers", "recompute_norm_num_layers"):
            yield from beyond_last_layer(self, name, getattr(self, name), config)
        for name, neutral in _ONE_MLP_CALL.items():
            if self.recompute_norm and getattr(config, name, neutral) != neutral:
                yield f"{spell('recompute_norm')} cannot be combined with {spell(name)}"
