"""The flags of norm + linear."""

from collections.abc import Iterator
from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, switch
from mindspeed_npu.megatron.protocols.config import Config


@dataclass(frozen=True, kw_only=True)
class NormLinearFlags(FlagGroup):
    fused_norm_linear: bool = switch("fuse each norm with the column-parallel linear after it", Effect.ROUNDS)
    use_fused_rmsnorm: bool = switch("compute RMSNorm in one kernel", Effect.ROUNDS)
    use_ascend_mc2: bool = switch(
        "overlap sequence-parallel collectives with matmuls", Effect.ROUNDS, implies=("fused_norm_linear",)
    )
    use_mc2: bool = switch("its older name", Effect.ROUNDS, implies=("use_ascend_mc2",))

    def model_problems(self, config: Config) -> Iterator[str]:
        yield from mc2_problems(self, config.tensor_model_parallel_size, config.sequence_parallel)


def mc2_problems(options: NormLinearFlags, tp_size: int, sequence_parallel: bool) -> Iterator[str]:
    if options.use_ascend_mc2 and not (tp_size > 1 and sequence_parallel):
        yield (
            f"{spell('use_ascend_mc2')} needs {spell('sequence_parallel')} "
            f"and {spell('tensor_model_parallel_size')} above 1"
        )
