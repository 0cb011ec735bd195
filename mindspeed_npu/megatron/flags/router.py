"""The flags of the router, of shared experts, and of which layers have experts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from mindspeed_npu.megatron.flags import Effect, FlagGroup, dashed, spell, switch, value
from mindspeed_npu.megatron.protocols.config import Config

SOFTMAX_TOPK, PAI, GREEDY = OWN_TYPES = ("softmax_topk", "pai_megatron_aux_loss", "group_limited_greedy")
_TYPE = "moe_router_load_balancing_type"
# Where both are given, Megatron's spelling wins, as in MindSpeed-LLM.
_SPELLINGS = {
    "n_group": "moe_router_num_groups",
    "topk_group": "moe_router_group_topk",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
}
# The balancing types under which MindSpeed-LLM reads each option.
_READ_UNDER = {
    "norm_topk_prob": ("aux_loss", SOFTMAX_TOPK, GREEDY),
    "seq_aux": ("none", GREEDY),
    "moe_device_level_aux_loss_coeff": (GREEDY,),
    "moe_comm_aux_loss_coeff": (GREEDY,),
    "topk_softmax_in_fp32": ("aux_loss", "seq_aux_loss", "none", PAI),
    "moe_revert_type_after_topk": (SOFTMAX_TOPK,),
}


@dataclass(frozen=True, kw_only=True)
class RouterFlags(FlagGroup):
    CHOICES: ClassVar[Mapping[str, tuple[str, ...]]] = {dashed(_TYPE): OWN_TYPES}

    norm_topk_prob: bool = switch("scale a token's expert weights to sum to 1", Effect.MODEL)
    seq_aux: bool = switch("balance the experts within each sequence", Effect.MODEL)
    moe_device_level_aux_loss_coeff: float = value(float, "of the loss that balances groups", Effect.MODEL, 0.0)
    moe_comm_aux_loss_coeff: float = value(float, "of the loss that balances tokens sent to groups", Effect.MODEL, 0.0)
    router_gating_in_fp32: bool = switch("the same as --moe-router-dtype fp32", Effect.MODEL)
    topk_softmax_in_fp32: bool = switch("choose among float32 softmax scores", Effect.MODEL)
    moe_revert_type_after_topk: bool = switch("the same, for softmax_topk", Effect.MODEL)
    fix_router: bool = switch("deal tokens to the experts in turn, for measuring speed", Effect.MODEL)
    n_shared_experts: int | None = value(int, "experts that every token passes through", Effect.MODEL)
    shared_expert_gate: bool = switch("scale the shared experts' output by a sigmoid gate", Effect.MODEL)
    shared_expert_gate_output_dimension: int = value(int, "of that gate: 1 or the hidden size", Effect.MODEL, 1)
    first_k_dense_replace: int | None = value(int, "leading layers without experts", Effect.MODEL, least=-1)
    moe_intermediate_size: int | None = value(int, "the same as --moe-ffn-hidden-size", Effect.MODEL)
    n_group: int | None = value(int, "the same as --moe-router-num-groups", Effect.MODEL)
    topk_group: int | None = value(int, "the same as --moe-router-group-topk", Effect.MODEL)
    routed_scaling_factor: float | None = value(float, "the same as --moe-router-topk-scaling-factor", Effect.MODEL)

    def configure(self, config: Config) -> None:
        if not (getattr(config, "num_moe_experts", None) or getattr(config, "num_experts", None)):
            return
        for ours, megatrons in _SPELLINGS.items():
            if getattr(self, ours) and not getattr(config, megatrons, None):
                setattr(config, megatrons, getattr(self, ours))
        if self.moe_intermediate_size:
            config.moe_ffn_hidden_size = self.moe_intermediate_size
        if balancing_type(config) in OWN_TYPES:
            # It is true of them, and Megatron refuses a top-1 without it.
            config.moe_router_pre_softmax = True
        if self.router_gating_in_fp32:
            config.moe_router_dtype = "fp32"
        if (width := _shared_width(self, config)) and not config.moe_shared_expert_intermediate_size:
            config.moe_shared_expert_intermediate_size = width
        if config.num_layers:
            config.moe_layer_freq = _expert_layers(self.first_k_dense_replace, config)

    def model_problems(self, config: Config) -> Iterator[str]:
        if not config.num_moe_experts:
            return
        if (self.first_k_dense_replace or 0) >= config.num_layers:
            yield (
                f"{spell('first_k_dense_replace')} is {self.first_k_dense_replace}, which leaves none of the "
                f"{config.num_layers} layers with experts"
            )
        shared = getattr(config, "moe_shared_expert_intermediate_size", None)
        if (width := _shared_width(self, config)) and width != shared:
            yield (
                f"{spell('n_shared_experts')} makes the shared experts {width} wide, and "
                f"{spell('moe_shared_expert_intermediate_size')} {shared}: give only one of them"
            )
        if self.shared_expert_gate and self.shared_expert_gate_output_dimension not in (1, config.hidden_size):
            yield f"{spell('shared_expert_gate_output_dimension')} must be 1 or the hidden size, {config.hidden_size}"
        yield from _routing_problems(self, config)


def balancing_type(config: Config) -> str:
    """Later releases take a list. Several types come back as one string that equals none of them."""
    kind = getattr(config, _TYPE, None) or "aux_loss"
    return kind if isinstance(kind, str) else " ".join(kind)


def acting(options: RouterFlags, config: Config) -> dict[str, Any]:
    """The options of the router that are given, and that its balancing type reads."""
    given, kind = options.given(), balancing_type(config)
    return {name: given[name] for name, kinds in _READ_UNDER.items() if name in given and kind in kinds}


def unread(options: RouterFlags, config: Config) -> list[str]:
    """The flags that are given, and that this router passes over, as MindSpeed-LLM's does."""
    kind, read = balancing_type(config), acting(options, config)
    is_sigmoid = config.moe_router_score_function == "sigmoid"
    is_biased = kind == SOFTMAX_TOPK or (is_sigmoid and kind not in OWN_TYPES)
    is_unscaled = kind == PAI or ("norm_topk_prob" in read and kind != SOFTMAX_TOPK)
    others = {
        "moe_router_enable_expert_bias": config.moe_router_enable_expert_bias and not is_biased,
        "moe_router_score_function": is_sigmoid and kind in OWN_TYPES,
        "moe_router_group_topk": config.moe_router_group_topk and kind in (SOFTMAX_TOPK, PAI),
        "moe_router_topk_scaling_factor": config.moe_router_topk_scaling_factor not in (None, 1) and is_unscaled,
        "shared_expert_gate": options.shared_expert_gate and not config.moe_shared_expert_intermediate_size,
        "moe_aux_loss_coeff": config.moe_aux_loss_coeff and kind == SOFTMAX_TOPK,
    }
    ours = [name for name in options.given() if name in _READ_UNDER and name not in read]
    return [dashed(name) for name in (*ours, *filter(others.get, others))]


def _shared_width(options: RouterFlags, config: Config) -> int:
    width = getattr(config, "moe_ffn_hidden_size", None) or config.ffn_hidden_size
    return (options.n_shared_experts or 0) * (width or 0)


def has_experts(config: Config) -> list[int]:
    """1 or 0 for each layer, no-op layers included."""
    given = config.moe_layer_freq
    return given if isinstance(given, list) else [int(layer % given == 0) for layer in range(config.num_layers)]


def _expert_layers(first_k: int | None, config: Config) -> int | list[int]:
    """Megatron's `moe_layer_freq`. A list makes it store each layer apart, so there is one only for a mixed model."""
    given = getattr(config, "moe_layer_freq", None)
    if isinstance(given, list):
        return [0 if layer < (first_k or 0) else kind for layer, kind in enumerate(given)]
    # After a first-k of 0, MindSpeed-LLM reads no frequency. The sign of one never mattered.
    if first_k == 0:
        return 1
    every = abs(given or 1)
    if first_k is None or first_k < 0:
        return every
    return [int(layer >= first_k and layer % every == 0) for layer in range(config.num_layers)]


def _routing_problems(options: RouterFlags, config: Config) -> Iterator[str]:
    kind = balancing_type(config)
    groups, kept = getattr(config, "moe_router_num_groups", None), getattr(config, "moe_router_group_topk", None)
    topk = getattr(config, "moe_router_topk", None) or 2
    if " " in kind and (set(kind.split()) & set(OWN_TYPES) or options.given().keys() & _READ_UNDER.keys()):
        yield f"{spell(_TYPE)} is {kind}, but MindSpeed-LLM's router flags and types go with only one type"
    if kind in OWN_TYPES:
        for name in ("moe_expert_capacity_factor", "moe_router_fusion", "moe_enable_routing_replay"):
            if (getattr(config, name, None) or 0) > 0:
                yield f"{spell(_TYPE)} {kind} cannot be combined with {spell(name)}"
    if options.fix_router and getattr(config, "moe_pad_expert_input_to_capacity", False):
        yield f"{spell('fix_router')} cannot be combined with {spell('moe_pad_expert_input_to_capacity')}"
    scores = getattr(config, "moe_router_score_function", None) or "softmax"
    if options.seq_aux and scores not in ("softmax", "sigmoid"):
        yield f"{spell('seq_aux')} needs softmax or sigmoid scores, not {scores}"
    if kind == GREEDY and not (groups and kept):
        yield f"{spell(_TYPE)} {kind} needs {spell('moe_router_num_groups')} and {spell('moe_router_group_topk')}"
    if not (groups and kept) or kind in (SOFTMAX_TOPK, PAI):
        return
    if topk > (reachable := kept * (config.num_moe_experts // groups)):
        yield f"{spell('moe_router_topk')} is {topk}, but {spell('moe_router_group_topk')} leaves {reachable} experts"
    if "topk_softmax_in_fp32" in acting(options, config) and kept < groups and topk // kept != 2:
        yield (
            f"in MindSpeed-LLM, {spell('topk_softmax_in_fp32')} also ranks groups by their 2 best experts instead of "
            f"{topk // kept}, which we lack: use {spell('router_gating_in_fp32')}"
        )
