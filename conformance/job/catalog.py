"""The flags that the check follows, and where each one's value goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance.job import values
from conformance.job.values import count, count_or_zero, fraction, number, one_of
from mindspeed_npu.megatron.features import DEFAULTS, FEATURES, FLAGS, written
from mindspeed_npu.megatron.flags import Effect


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
    # The adaptor's rules need it, but the check trains on tokens of its own.
    is_data: bool = False


def _off(target: str) -> Flag:
    return Flag(target, constant=False)


def _with_ours(flag: str, *choices: str) -> Callable[[str], str]:
    """Megatron's choices, and those that the features add."""
    return one_of(*choices, *(choice for feature in FEATURES for choice in feature.flags.CHOICES.get(flag, ())))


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
    "--decoder-first-pipeline-num-layers": Flag("config.num_layers_in_first_pipeline_stage", values.layer_count),
    "--decoder-last-pipeline-num-layers": Flag("config.num_layers_in_last_pipeline_stage", values.layer_count),
    **_named_alike("config", None, "account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split"),
    "--cp-comm-type": Flag("config.cp_comm_type", one_of("p2p", "a2a", "allgather", "all_gather")),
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
    "--max-position-embeddings": Flag("positions", count, size_only=True),
    "--vocab-size": Flag("vocabulary", count, size_only=True),
    "--bf16": Flag("bf16"),
    "--fp16": Flag("fp16"),
    "--normalization": Flag("norm", one_of("LayerNorm", "RMSNorm")),
    "--swiglu": Flag("activation", constant="swiglu"),
    "--squared-relu": Flag("activation", constant="squared_relu"),
    "--disable-bias-linear": _off("bias"),
    "--untie-embeddings-and-output-weights": _off("tied_embeddings"),
    "--position-embedding-type": Flag("gpt.position_embedding_type", one_of("learned_absolute", "rope", "none")),
    "--use-rotary-position-embeddings": Flag("gpt.position_embedding_type", constant="rope"),
    "--rotary-base": Flag("gpt.rotary_base", count),
    "--rotary-percent": Flag("gpt.rotary_percent", number),
    "--use-rope-scaling": Flag("gpt.rope_scaling"),
    "--rotary-seq-len-interpolation-factor": Flag("gpt.seq_len_interpolation_factor", count),
    "--reset-attention-mask": Flag("packed"),
    "--window-size": Flag("config.window_size", values.window),
    "--window-attn-skip-freq": Flag("config.window_attn_skip_freq", values.every_so_many),
    "--multi-latent-attention": Flag("is_latent"),
    **_named_alike("latent", count, "q-lora-rank kv-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim"),
    **_named_alike("latent", number, "rotary-scaling-factor mscale mscale-all-dim"),
    "--rope-type": Flag("latent.rope_type", one_of("rope", "yarn")),
    "--mtp-num-layers": Flag("config.mtp_num_layers", values.count_or_none_at_zero),
    "--mtp-loss-scaling-factor": Flag("config.mtp_loss_scaling_factor", number),
    "--calculate-per-token-loss": Flag("config.calculate_per_token_loss"),
    "--no-bias-swiglu-fusion": _off("fuses_swiglu"),
    "--no-bias-gelu-fusion": _off("fuses_gelu"),
    "--no-bias-dropout-fusion": _off("config.bias_dropout_fusion"),
    "--no-fp8-wgrad": _off("config.fp8_wgrad"),
    "--first-last-layers-bf16": Flag("config.first_last_layers_bf16"),
    **_named_alike("config", count_or_zero, "num-layers-at-start-in-bf16 num-layers-at-end-in-bf16"),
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
    "--moe-token-dispatcher-type": Flag(
        "dispatcher", _with_ours("--moe-token-dispatcher-type", "allgather", "alltoall")
    ),
    "--moe-router-load-balancing-type": Flag(
        "config.moe_router_load_balancing_type",
        _with_ours("--moe-router-load-balancing-type", "aux_loss", "seq_aux_loss", "none"),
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
}

_OPTIMIZER = {
    "--optimizer": Flag("optimizer", one_of("adam", "sgd")),
    **_named_alike("update", number, "weight-decay clip-grad adam-eps"),
    **_named_alike("update", fraction, "adam-beta1 adam-beta2 sgd-momentum"),
    "--loss-scale": Flag("update.loss_scale", number),
    # With --no-save-optim, every restart is such a start.
    **dict.fromkeys(("--finetune", "--no-load-optim", "--no-save-optim"), Flag("starts_from_weights")),
    "--pretrained-checkpoint": Flag("starts_from_weights", bool),
    "--ckpt-format": Flag("checkpoint_format", one_of("torch", "torch_dist")),
    "--dist-ckpt-optim-fully-reshardable": Flag("fully_reshardable"),
}


def _feature_flags() -> dict[str, Flag]:
    """`Options` checks their values. The check cannot make a checkpoint of MindSpeed's."""
    parsers: dict[type, Any] = {bool: None, int: values.integer, float: values.signed_number, str: str}
    return {
        written(name): Flag(
            f"options.{name}", parsers[flag.type], not DEFAULTS[name], is_data=flag.effect is Effect.DATA
        )
        for name, flag in FLAGS.items()
        if name != "import_mindspeed_checkpoint"
    }


# Megatron lets these win over the other flag for the same value, in whatever order they stand.
OVERRIDING = ("--recompute-activations", "--use-rotary-position-embeddings", "--grad-reduce-in-bf16")
MODELLED = {**_LAYOUT, **_MODEL, **_EXPERTS, **_OPTIMIZER, **_feature_flags()}
