"""The flags that the check follows, and where each one's value goes."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from conformance.job import values
from conformance.job.values import count, count_or_zero, fraction, number, one_of
from mindspeed_npu.megatron.features import Options


@dataclass(frozen=True)
class Flag:
    # A field of `Spec`, or after a dot a key in one. The rest are worked into a `Spec` by `describe`.
    target: str
    # None for a switch, which stores `constant`.
    parse: Callable[[str], Any] | None = None
    constant: Any = True
    takes_list: bool = False
    # Only the estimates need it, so the check goes on if its value cannot be resolved.
    size_only: bool = False


def _off(target: str) -> Flag:
    return Flag(target, constant=False)


def _named_alike(group: str, parse: Callable[[str], Any] | None, names: str) -> dict[str, Flag]:
    return {f"--{name}": Flag(f"{group}.{name.replace('-', '_')}", parse) for name in names.split()}


_LAYOUT = {
    "--tensor-model-parallel-size": Flag("tp", count),
    "--pipeline-model-parallel-size": Flag("pp", values.layer_count),
    "--expert-model-parallel-size": Flag("ep", count),
    "--expert-tensor-parallel-size": Flag("expert_tp", count),
    "--context-parallel-size": Flag("cp", count),
    "--num-virtual-stages-per-pipeline-rank": Flag("virtual_stages", values.layer_count),
    "--num-layers-per-virtual-pipeline-stage": Flag("layers_per_virtual_stage", values.layer_count),
    "--sequence-parallel": Flag("sequence_parallel"),
    "--use-distributed-optimizer": Flag("distributed"),
    **_named_alike("ddp", None, "overlap-grad-reduce overlap-param-gather"),
    "--ddp-average-in-collective": Flag("ddp.average_in_collective"),
    "--accumulate-allreduce-grads-in-fp32": Flag("ddp.grad_reduce_in_fp32"),
    "--grad-reduce-in-bf16": _off("ddp.grad_reduce_in_fp32"),
}

_MODEL = {
    "--num-layers": Flag("layers", values.layer_count),
    "--hidden-size": Flag("hidden", count),
    "--ffn-hidden-size": Flag("ffn", count),
    "--num-attention-heads": Flag("heads", count),
    "--kv-channels": Flag("head_size", count),
    "--group-query-attention": Flag("group_query_attention"),
    "--num-query-groups": Flag("query_groups", count),
    "--seq-length": Flag("sequence", count, size_only=True),
    "--micro-batch-size": Flag("microbatch_size", count, size_only=True),
    "--global-batch-size": Flag("batch_size", count, size_only=True),
    "--vocab-size": Flag("vocabulary", count, size_only=True),
    "--padded-vocab-size": Flag("vocabulary", count, size_only=True),
    "--bf16": Flag("bf16"),
    "--fp16": Flag("fp16"),
    "--normalization": Flag("norm", one_of("LayerNorm", "RMSNorm")),
    "--swiglu": Flag("activation", constant="swiglu"),
    "--geglu": Flag("activation", constant="geglu"),
    "--squared-relu": Flag("activation", constant="squared_relu"),
    "--disable-bias-linear": _off("bias"),
    "--untie-embeddings-and-output-weights": _off("tied_embeddings"),
    "--position-embedding-type": Flag("gpt.position_embedding_type", one_of("learned_absolute", "rope", "none")),
    "--use-rotary-position-embeddings": Flag("gpt.position_embedding_type", constant="rope"),
    **_named_alike("gpt", number, "rotary-base rotary-percent"),
    "--norm-epsilon": Flag("config.layernorm_epsilon", number),
    "--apply-layernorm-1p": Flag("config.layernorm_zero_centered_gamma"),
    "--no-gradient-accumulation-fusion": _off("config.gradient_accumulation_fusion"),
    **_named_alike("config", fraction, "attention-dropout hidden-dropout"),
    **_named_alike(
        "config", None, "add-qkv-bias qk-layernorm rotary-interleaved attention-softmax-in-fp32 moe-layer-recompute"
    ),
    "--recompute-activations": Flag("config.recompute_granularity", constant="selective"),
    "--recompute-granularity": Flag("config.recompute_granularity", one_of("full", "selective")),
    "--recompute-method": Flag("config.recompute_method", one_of("uniform", "block")),
    "--recompute-num-layers": Flag("config.recompute_num_layers", count_or_zero),
    "--recompute-modules": Flag(
        "config.recompute_modules", one_of("core_attn", "layernorm", "mlp", "moe", "shared_experts"), takes_list=True
    ),
}

_EXPERTS = {
    "--num-experts": Flag("experts", count_or_zero),
    "--moe-ffn-hidden-size": Flag("expert_ffn", count),
    "--moe-shared-expert-intermediate-size": Flag("shared_ffn", count),
    "--moe-router-topk": Flag("top_k", count),
    "--moe-layer-freq": Flag("moe_frequency", values.layer_pattern),
    "--moe-token-dispatcher-type": Flag("dispatcher", one_of("allgather", "alltoall", "alltoall_seq")),
    "--moe-router-load-balancing-type": Flag(
        "config.moe_router_load_balancing_type", one_of("aux_loss", "seq_aux_loss", "none")
    ),
    "--moe-router-score-function": Flag("config.moe_router_score_function", one_of("softmax", "sigmoid")),
    "--moe-router-dtype": Flag("config.moe_router_dtype", one_of("fp32")),
    "--moe-token-drop-policy": Flag("config.moe_token_drop_policy", one_of("probs", "position")),
    "--moe-expert-capacity-factor": Flag("config.moe_expert_capacity_factor", values.capacity_factor),
    **_named_alike("config", count, "moe-router-num-groups moe-router-group-topk"),
    **_named_alike(
        "config",
        number,
        "moe-aux-loss-coeff moe-z-loss-coeff moe-router-topk-scaling-factor moe-router-bias-update-rate",
    ),
    **_named_alike(
        "config",
        None,
        "moe-router-pre-softmax moe-router-enable-expert-bias moe-pad-expert-input-to-capacity "
        "moe-shared-expert-overlap moe-shared-expert-gate moe-apply-probs-on-input",
    ),
    # MindSpeed-LLM's own names.
    "--moe-intermediate-size": Flag("expert_ffn", count),
    "--first-k-dense-replace": Flag("leading_dense_layers", values.count_or_none),
    "--n-shared-experts": Flag("shared_experts", count_or_zero),
    "--routed-scaling-factor": Flag("config.moe_router_topk_scaling_factor", number),
    "--router-gating-in-fp32": Flag("config.moe_router_dtype", constant="fp32"),
}

_OPTIMIZER = {
    "--optimizer": Flag("optimizer", one_of("adam", "sgd")),
    **_named_alike("update", number, "weight-decay clip-grad adam-eps"),
    **_named_alike("update", fraction, "adam-beta1 adam-beta2 sgd-momentum"),
    "--ckpt-format": Flag("checkpoint_format", one_of("torch", "torch_dist")),
    "--dist-ckpt-optim-fully-reshardable": Flag("fully_reshardable"),
}


def _feature_flags() -> dict[str, Flag]:
    """All of `Options`, which checks the values. Stock has no 8-bit path to compare with, nor a foreign checkpoint."""
    flags = {}
    for option in fields(Options):
        if "fp8" not in option.name and option.name != "import_mindspeed_checkpoint":
            parse = {bool: None, int: values.integer, float: number, str: str}[option.metadata["flag"].type]
            name = f"--{'no-' if option.default is True else ''}{option.name.replace('_', '-')}"
            flags[name] = Flag(f"options.{option.name}", parse, constant=not option.default)
    return flags


MODELLED = {**_LAYOUT, **_MODEL, **_EXPERTS, **_OPTIMIZER, **_feature_flags()}
