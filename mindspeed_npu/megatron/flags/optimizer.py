"""The flags of the optimizer's state and of parameter sync."""

from collections.abc import Iterator
from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, switch, value
from mindspeed_npu.megatron.protocols.config import Args, Config

# Each of these keeps masters or moments somewhere that we cannot see.
_OWN_STORAGE = (
    *("optimizer_cpu_offload", "use_precision_aware_optimizer", "reuse_grad_buf_for_mxfp8_param_ag"),
    *("use_custom_fsdp", "use_megatron_fsdp", "fp8_param_gather", "fp4_param_gather"),
)


@dataclass(frozen=True, kw_only=True)
class OptimizerFlags(FlagGroup):
    compress_optimizer: bool = switch("keep Adam's moments compressed between steps", Effect.SAME_BITS)
    reuse_fp32_param: bool = switch(
        "keep bf16 weights and their fp32 masters in one storage", Effect.SAME_BITS, implies=("split_param_sync",)
    )
    fused_adamw: bool = switch(
        "update weights and masters in one pass", Effect.ROUNDS_UPDATE, implies=("reuse_fp32_param",)
    )
    swap_optimizer: bool = switch("keep masters and Adam's moments in host memory between steps", Effect.SAME_BITS)
    swap_optimizer_times: int = value(
        int, "the device holds at most 1/N of the swapped state during a step; 0 is as 1", Effect.SAME_BITS, 16
    )
    disable_gloo_group: bool = switch(
        "create no gloo groups; checkpoints travel through the device group", Effect.SAME_BITS
    )
    hccl_slice_size: int = value(
        int, "elements of a checkpoint that cross the device group at once", Effect.SAME_BITS, 10 * 2**20, least=1
    )
    import_mindspeed_checkpoint: bool = switch(
        "load on every rank or on none; MindSpeed's checkpoints are recognized without it", Effect.SAME_BITS
    )

    def model_problems(self, config: Config) -> Iterator[str]:
        if self.swap_optimizer and getattr(config, "qk_clip", False):
            yield f"{spell('swap_optimizer')} cannot be combined with {spell('qk_clip')}, which edits masters in place"

    def run_problems(self, args: Args) -> Iterator[str]:
        """Also for an optimizer's own settings, which have the same names."""
        conflicts = [name for name in _OWN_STORAGE if getattr(args, name, False)]
        for flag in ("fused_adamw", "reuse_fp32_param", "compress_optimizer", "swap_optimizer"):
            if not getattr(self, flag):
                continue
            if conflicts:
                yield f"{spell(flag)} cannot be combined with {spell(conflicts[0])}"
            if flag in ("fused_adamw", "reuse_fp32_param") and not args.bf16:
                yield f"{spell(flag)} needs {spell('bf16')}"
            if flag != "reuse_fp32_param" and args.optimizer != "adam":
                yield f"{spell(flag)} needs {spell('optimizer')} adam"


@dataclass(frozen=True, kw_only=True)
class ParamSyncFlags(FlagGroup):
    split_param_sync: bool = switch("let each chained optimizer gather only its own parameters", Effect.SAME_BITS)
