"""Flags that hold for the whole process, and only while they are on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mindspeed_npu.megatron.flags import Effect, FlagGroup, switch

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, kw_only=True)
class ProcessFlags(FlagGroup):
    npu_deterministic: bool = switch("choose only deterministic kernels and collectives", Effect.ROUNDS)
