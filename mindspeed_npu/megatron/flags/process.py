"""Flags that hold for the whole process, and only while they are on."""

from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, FlagGroup, switch


@dataclass(frozen=True, kw_only=True)
class ProcessFlags(FlagGroup):
    npu_deterministic: bool = switch("choose only deterministic kernels and collectives", Effect.ROUNDS)
    use_deter_comp: bool = switch("its older name", Effect.ROUNDS, implies=("npu_deterministic",))
