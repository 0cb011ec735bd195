"""The flags of grouped experts and of their parallel paths."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import ClassVar

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, switch, value
from mindspeed_npu.megatron.protocols.config import Config

_GROUPED = ("moe_grouped_gemm",)
_OTHER_DISPATCHER = "they belong to different token dispatchers"
# Config fields that change the experts' formula, with the value at which they do not.
_NEUTRAL = {
    "activation_func_clamp_value": None,
    "glu_linear_offset": 0.0,
    "moe_latent_size": None,
    "moe_mlp_glu_interleave_size": None,
}
_DISPATCHER_OF = {
    "moe_alltoall_overlap_comm": "alltoall",
    "moe_allgather_overlap_comm": "allgather",
    "moe_bmm_mc2": "alltoall",
}


@dataclass(frozen=True, kw_only=True)
class ExpertFlags(FlagGroup):
    CHOICES: ClassVar[Mapping[str, tuple[str, ...]]] = {"--moe-token-dispatcher-type": ("alltoall_seq",)}

    moe_grouped_gemm: bool = switch("compute all local experts in two grouped matmuls", Effect.ROUNDS)
    gemm_gradient_accumulation_fusion: bool = switch(
        "add the experts' weight gradients straight into main_grad", Effect.ROUNDS, needs=_GROUPED
    )
    moe_tp_extend_ep: bool = switch(
        "spread whole experts over TP x EP ranks instead of slicing them", Effect.ROUNDS, needs=_GROUPED
    )
    moe_alltoall_overlap_comm: bool = switch(
        "compute expert weight gradients during the all-to-all",
        Effect.ROUNDS,
        needs=_GROUPED,
        excludes={"moe_allgather_overlap_comm": _OTHER_DISPATCHER},
    )
    moe_allgather_overlap_comm: bool = switch(
        "compute expert weight gradients during the reduce-scatter", Effect.ROUNDS, needs=_GROUPED
    )
    moe_bmm_mc2: bool = switch(
        "fuse the experts' collectives with batched matmuls, at fixed capacity",
        Effect.ROUNDS,
        needs=_GROUPED,
        excludes={
            "moe_allgather_overlap_comm": _OTHER_DISPATCHER,
            "moe_alltoall_overlap_comm": "each schedules the all-to-all itself",
            "moe_tp_extend_ep": "the first slices experts over TP and the second keeps them whole",
        },
    )
    moe_permute_fusion: bool = switch("sort tokens by expert, and sum them again, in fused kernels", Effect.ROUNDS)
    use_fused_moe_token_permute_and_unpermute: bool = switch(
        "MindSpeed's name for --moe-permute-fusion", Effect.ROUNDS, implies=("moe_permute_fusion",)
    )
    moe_permutation_async_comm: bool = switch("accepted for MindSpeed's scripts; changes nothing", Effect.SAME_BITS)
    prof_file: str | None = value(str, "mark each sequential expert with a profiler range", Effect.SAME_BITS)

    def configure(self, config: Config) -> None:
        if config.moe_token_dispatcher_type == "alltoall_seq":
            config.moe_token_dispatcher_type = "alltoall"
        # The field of this name asks for TransformerEngine's kernels.
        if self.moe_permute_fusion and not find_spec("transformer_engine"):
            config.moe_permute_fusion = False

    def model_problems(self, config: Config) -> Iterator[str]:
        if self.moe_grouped_gemm and config.num_moe_experts:
            tp_size, ep_size = config.expert_tensor_parallel_size, config.expert_model_parallel_size
            sizes = (1, tp_size * ep_size) if self.moe_tp_extend_ep else (tp_size, ep_size)
            yield from grouped_problems(self, config, *sizes)


def keeps_stock_permutation(config: Config, is_alone: bool) -> bool:
    """Whether `--moe-permute-fusion` leaves a layer as it is. A rank `is_alone` without EP and expert TP."""
    return bool(
        # TransformerEngine serves the flag.
        config.moe_permute_fusion
        # In these, tokens have unequal numbers of experts on a rank.
        or config.moe_expert_capacity_factor is not None
        or getattr(config, "moe_router_padding_for_quantization", False)
        or config.moe_token_dispatcher_type not in (("alltoall", "allgather") if is_alone else ("alltoall",))
        # These rely on what Megatron's own dispatchers hold.
        or getattr(config, "cuda_graph_impl", "none") != "none"
        or getattr(config, "transformer_impl", None) == "inference_optimized"
    )


def grouped_problems(options: ExpertFlags, config: Config, tp_size: int, ep_size: int) -> Iterator[str]:
    """For experts that are sliced over `tp_size` ranks and spread over `ep_size`."""
    grouped = spell("moe_grouped_gemm")
    if config.add_bias_linear:
        yield f"{grouped} has no biases: it needs add_bias_linear=False (--disable-bias-linear)"
    for name, neutral in _NEUTRAL.items():
        if getattr(config, name, neutral) != neutral:
            yield f"{grouped} cannot be combined with {spell(name)}"
    if config.moe_ffn_hidden_size % tp_size:
        yield (
            f"{spell('moe_ffn_hidden_size')} is {config.moe_ffn_hidden_size}, "
            f"not a multiple of {spell('expert_tensor_parallel_size')}, {tp_size}"
        )
    if (config.num_moe_experts or 0) % ep_size:
        yield (
            f"num_moe_experts (--num-experts) is {config.num_moe_experts}, not a multiple of the {ep_size} ranks that "
            f"{spell('moe_tp_extend_ep' if options.moe_tp_extend_ep else 'expert_model_parallel_size')} "
            "spreads them over"
        )
    for flag, dispatcher in _DISPATCHER_OF.items():
        if getattr(options, flag) and config.moe_token_dispatcher_type != dispatcher:
            yield (
                f"{spell(flag)} needs {spell('moe_token_dispatcher_type')} {dispatcher}, "
                f"not {config.moe_token_dispatcher_type}"
            )
    if options.moe_alltoall_overlap_comm and ep_size == 1:
        yield f"{spell('moe_alltoall_overlap_comm')} needs {spell('expert_model_parallel_size')} above 1"
    if options.moe_allgather_overlap_comm and config.moe_permute_fusion:
        yield f"{spell('moe_allgather_overlap_comm')} cannot be combined with {spell('moe_permute_fusion')}"
    if options.moe_bmm_mc2 and not config.moe_pad_expert_input_to_capacity:
        yield (
            f"{spell('moe_bmm_mc2')} needs a fixed capacity: "
            f"{spell('moe_pad_expert_input_to_capacity')} with {spell('moe_expert_capacity_factor')}"
        )
