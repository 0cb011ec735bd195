"""A job as plain data. The user's job and each small one that stands for it are both a `Spec`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from conformance.job.errors import JobError
from conformance.job.flags import Flags
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.compression import parse_layer_ranges

# Megatron's command line has other defaults than its config classes.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "config": {
        "hidden_dropout": 0.1,
        "attention_dropout": 0.1,
        "attention_softmax_in_fp32": False,
        "gradient_accumulation_fusion": True,
        "moe_aux_loss_coeff": 0.0,
    },
    "gpt": {"position_embedding_type": "learned_absolute"},
    "ddp": {},
    "update": {"clip_grad": 1.0},
    "options": {},
}
_SIZE_FLAGS = {"layers": "--num-layers", "hidden": "--hidden-size", "heads": "--num-attention-heads"}


@dataclass(frozen=True, kw_only=True)
class Spec:
    world_size: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int
    virtual_stages: int = 1
    sequence_parallel: bool = False

    layers: int
    hidden: int
    heads: int
    query_groups: int
    head_size: int
    ffn: int
    sizes_assumed: bool
    # 0: not given.
    sequence: int = 0
    vocabulary: int = 0
    microbatch_size: int = 1
    dtype: str
    norm: str = "LayerNorm"
    activation: str = "gelu"
    bias: bool = True
    tied_embeddings: bool = True
    # Whether attention keeps its scores for backward, which grow with the square of the sequence.
    keeps_scores: bool

    experts: int = 0
    top_k: int = 2
    expert_ffn: int
    shared_ffn: int
    # For each layer, whether it has experts.
    moe_layers: tuple[bool, ...]
    dispatcher: str = "allgather"

    optimizer: str = "adam"
    distributed: bool = False
    checkpoint_format: str = "torch_dist"
    fully_reshardable: bool = False

    # Further keywords of TransformerConfig, GPTModel, DistributedDataParallelConfig and OptimizerConfig.
    config: Mapping[str, Any]
    gpt: Mapping[str, Any]
    ddp: Mapping[str, Any]
    update: Mapping[str, Any]
    options: Options

    @property
    def dp(self) -> int:
        """The ranks that hold the same dense parameters, context-parallel ones included."""
        return self.world_size // (self.tp * self.pp)

    @property
    def expert_dp(self) -> int:
        return self.world_size // (self.expert_tp * self.ep * self.pp) if self.experts else 1

    @property
    def expert_ranks(self) -> int:
        """The ranks that hold different experts."""
        return self.ep * (self.expert_tp if self.options.moe_tp_extend_ep else 1)

    @property
    def chunk_layers(self) -> int:
        return math.ceil(self.layers / (self.pp * self.virtual_stages))

    @property
    def compressed_layers(self) -> tuple[bool, ...]:
        return tuple(self.options.compresses_layer(index + 1) for index in range(self.layers))


def describe(flags: Flags, world_size: int | None) -> Spec:
    """The job that Megatron would make of these flags. What it would need and is not given is assumed and noted."""
    groups = {name: dict(defaults) for name, defaults in _DEFAULTS.items()}
    given: dict[str, Any] = {}
    for target, value in flags.values.items():
        group, _, key = target.rpartition(".")
        (groups[group] if group else given)[key] = value
    try:
        options = Options.from_names(groups.pop("options"))
    except ValueError as error:
        raise JobError(str(error)) from None
    if given.get("bf16") and given.get("fp16"):
        raise JobError("--bf16 cannot be combined with --fp16")
    groups["ddp"].setdefault("grad_reduce_in_fp32", not given.get("fp16"))
    if not given.get("experts"):
        groups["config"] = {key: value for key, value in groups["config"].items() if not key.startswith("moe_")}
        if idle := [flag for flag in flags.modelled if flag.startswith("--moe-")]:
            flags.notes.append(f"without --num-experts, these have no effect: {' '.join(idle)}")
    else:
        _stand_in_for_router(flags, groups["config"], given.get("top_k"))
    if "query_groups" in given and not given.get("group_query_attention"):
        flags.notes.append("--num-query-groups has no effect without --group-query-attention")
        del given["query_groups"]

    tp, pp = given.get("tp", 1), given.get("pp", 1)
    if missing := [flag for name, flag in _SIZE_FLAGS.items() if name not in given]:
        flags.notes.append(f"without {', '.join(missing)}, the check assumes sizes that fit")
        _assume_sizes(given, options)
    layers, hidden, heads = (given[name] for name in _SIZE_FLAGS)
    gated = given.get("activation") == "swiglu"
    ffn = given.get("ffn", max(4 * hidden * 2 // 3 // 64, 1) * 64 if gated else 4 * hidden)
    expert_ffn = given.get("expert_ffn", ffn)
    derived = {
        "world_size": 0,
        "expert_tp": given.get("expert_tp", tp) if given.get("experts") else tp,
        "virtual_stages": given.get(
            "virtual_stages", max(layers // pp // given.get("layers_per_virtual_stage", layers), 1)
        ),
        "sequence_parallel": given.get("sequence_parallel", False) and tp > 1,
        "query_groups": given.get("query_groups", 1) if given.get("group_query_attention") else heads,
        "head_size": given.get("head_size", hidden // heads),
        "keeps_scores": "--use-flash-attn" not in (*flags.modelled, *flags.not_modelled),
        "ffn": ffn,
        "sizes_assumed": bool(missing),
        "expert_ffn": expert_ffn,
        "shared_ffn": given.get("shared_ffn", given.get("shared_experts", 0) * expert_ffn),
        "moe_layers": _moe_layers(given),
        "dispatcher": given.get("dispatcher", "allgather").removesuffix("_seq"),
        "dtype": "bfloat16" if given.get("bf16") else "float16" if given.get("fp16") else "float32",
    }
    direct = {field.name: given[field.name] for field in fields(Spec) if field.name in given}
    spec = Spec(**{**direct, **derived, **groups, "options": options})
    if world_size is None:
        world_size = pp * math.lcm(tp * spec.cp, spec.expert_tp * spec.ep)
        flags.world_size_assumed = True
        flags.notes.append(f"without --world-size, the check assumes the smallest that fits, {world_size}")
    return replace(spec, world_size=world_size)


def _stand_in_for_router(flags: Flags, config: dict[str, Any], top_k: int | None) -> None:
    """A router that the check lacks is not bound by the rules of Megatron's, so take one of those that fits."""
    if not {"--moe-router-score-function", "--moe-router-load-balancing-type"}.isdisjoint(flags.not_modelled):
        if config.get("moe_router_enable_expert_bias"):
            config["moe_router_score_function"] = "sigmoid"
        elif top_k == 1:
            config["moe_router_pre_softmax"] = True


def _assume_sizes(given: dict[str, Any], options: Options) -> None:
    tp, pattern = given.get("tp", 1), given.get("moe_frequency")
    stage = given.get("virtual_stages", 2 if "layers_per_virtual_stage" in given else 1)
    unit = given.get("pp", 1) * stage * given.get("layers_per_virtual_stage", 1)
    named = [layers[-1] for layers in parse_layer_ranges(options.compress_activation) or ()]
    named += [options.recompute_activation_function_num_layers or 0, options.recompute_norm_num_layers or 0, 4]
    given.setdefault(
        "layers", len(pattern) if isinstance(pattern, list) else math.ceil(min(max(named), 4096) / unit) * unit
    )
    given.setdefault("heads", 2 * math.lcm(tp, given.get("query_groups", 1)))
    given.setdefault("hidden", 192 * given["heads"])


def _moe_layers(given: Mapping[str, Any]) -> tuple[bool, ...]:
    layers: int = given["layers"]
    pattern = given.get("moe_frequency", 1)
    if not given.get("experts"):
        return (False,) * layers
    if isinstance(pattern, int):
        pattern = [index % pattern == 0 for index in range(layers)]
    if len(pattern) != layers:
        raise JobError(f"--moe-layer-freq lists {len(pattern)} layers, but --num-layers is {layers}")
    return tuple(bool(has) and index >= given.get("leading_dense_layers", 0) for index, has in enumerate(pattern))
