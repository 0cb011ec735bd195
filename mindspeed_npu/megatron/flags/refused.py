"""Flags of MindSpeed and MindSpeed-LLM that change values and that we lack. A job with one of them does not start."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from mindspeed_npu.megatron.flags.idle import Given, Row
from mindspeed_npu.megatron.flags.models import OtherSpecs


@dataclass(frozen=True)
class Gap(Row):
    instead: str = "there is no equivalent"
    # Of flags that are ours or Megatron's, the values that we lack.
    values: Mapping[str, Container[str]] = field(default_factory=dict)


GAPS = (
    Gap(
        "LoRA",
        "lora-fusion lora-ckpt-filter qlora qlora-save-dequantize save-lora-to-hf",
        """lora-target-modules lora-load lora-r lora-alpha lora-modules-to-save lora-register-forward-hook
        lu-lora-final-layer-index lu-lora-lr lu-lora-lr-ratio""",
    ),
    Gap(
        "other losses",
        "is-pairwise-dataset qad-enable",
        """dpo-loss-type dpo-beta dpo-label-smoothing ref-model refer-model-iter pref-ftx simpo-beta simpo-loss-type
        gamma-beta-ratio qad-teacher-load kl-temperature kl-loss-weight kl-loss-reduction""",
        values={"--stage": ("dpo", "simpo", "orm", "prm", "ray_ppo", "ray_online_dpo", "ray_grpo", "trl_ppo")},
    ),
    Gap(
        "sparse and compressed attention",
        """enable-dsa-indexer use-sparse-flash-attn use-fused-lightning-indexer use-fused-lightning-indexer-loss
        use-fused-lightning-indexer-kl-loss use-fused-sparse-flash-attention use-dsa-absorb init-norm-weight-in-fp32
        kv-compress index-share-for-mtp-iteration apply-rope-no-in-complex no-use-sparse-c8-indexer
        enable-mla-absorb enable-mla-scale-q-lora enable-mla-scale-kv-lora use-moba-attn""",
        """index-n-heads index-head-dim index-topk index-topk-freq index-topk-pattern index-skip-topk-offset scale-fmt
        indexer-loss-coeff indexer-qk-quant-scheme compress-ratios max-batch-size original-seq-len compress-rope-theta
        rope-theta rope-factor o-groups o-lora-rank sliding-window-size mtp-spec""",
        values={"--position-embedding-type": ("deepseek4",)},
    ),
    Gap(
        "linear attention and Mamba",
        "use-triton-gdn no-enable-linear-qkv",
        "full-attention-interval partial-rotary-factor mamba-d-ssm mamba-d-conv mamba-expand mamba-chunk-size",
        values={"--context-parallel-algo": ("mamba_cp_algo",)},
    ),
    Gap("other architectures", values={"--spec": OtherSpecs()}),
    Gap(
        "an offset in RMSNorm",
        "add-rmsnorm-offset",
        instead="--apply-layernorm-1p is the same formula, with weights that start at 0 and not at 1",
    ),
    Gap("hyper-connections", "enable-mhc use-triton-mhc use-fused-mhc", "hc-mult hc-sinkhorn-iters hc-eps"),
    Gap(
        "other layers and scales",
        """post-norm gelu-tanh input-embeds-norm share-kvstates input-layernorm-in-fp32 no-post-layer-norm
        rmsnorm-weight-in-fp32 use-triton-swiglu-limit""",
        """embedding-multiplier-scale output-multiplier-scale scale-emb scale-depth dim-model-base fc-type swiglu-limit
        output-logit-softcapping attn-logit-softcapping query-pre-attn-scalar cla-share-factor""",
    ),
    Gap(
        "ALiBi, and other rotary positions",
        "square-alibi-mask fill-neg-inf alibi-diagonal-opposite",
        "alibi-fusion-attn-type longrope-freqs-type long-factor short-factor long-mscale short-mscale dynamic-factor",
        values={"--rope-scaling-type": ("longrope", "plm"), "--position-embedding-type": ("alibi",)},
    ),
    Gap(
        "the attention operator's own masks",
        "adaptive-cp-manually-set-mask-list",
        "pre-tockens next-tockens",
        "use --sliding-window or --reset-attention-mask",
    ),
    Gap(
        "other routers",
        """moe-no-drop moe-dynamic-padding moe-use-sinkhorn no-use-rts enable-token-rearrange-opt
        input-jitter use-global-aux-loss""",
        "moe-train-capacity-factor noisy-gate-policy expert-interval num-zero-experts n-hash-layers moe-model-type",
        values={
            "--moe-router-load-balancing-type": ("sparsemixer_topk",),
            "--moe-router-score-function": ("sqrtsoftplus",),
            "--moe-router-dtype": ("fp8",),
        },
    ),
    Gap(
        "other optimizers, and quantized training",
        "enable-zero3 layerzero optimizer-ema o2-optimizer o2-gradient quant-grads",
        "ema-decay layerzero-config quant-states qat-scheme qat-quant-block-size",
        "--fused-adamw, --compress-optimizer and --swap-optimizer are the choices here",
        values={"--optimizer-selection": ("fused_ema_adamw",)},
    ),
    Gap(
        "other tokenizers, templates and fields of data",
        with_values="prompt-type-path dataset-additional-keys",
        instead="use --tokenizer-type PretrainedFromHF and one of MindSpeed-LLM's own templates",
        values={"--tokenizer-type": ("MagistralTokenizer",)},
    ),
    Gap(
        "other parallel layouts",
        """tp-2d use-nd-matmul unaligned-linear automated-pipeline automated-pipeline-perf auto-settings dist-train
        use-multiparameter-pipeline-model-parallel layerwise-disaggregated-training enable-elastic-training""",
        "tp-x tp-y nd1-dim1-size nd2-dim1-size",
    ),
    Gap(
        "MindSpeed's own modes",
        instead="leave out: every feature here is off until its flag is given",
        values={"--optimization-level": ("0", "1"), "--ai-framework": ("mindspore",)},
    ),
)
REFUSED = {flag: gap for gap in GAPS for flag in gap.flags}


def unsupported(given: Given, known: Container[str] = ()) -> dict[str, Gap]:
    """Those of the flags that we lack, with a value where that is the cause. A `known` flag is the script's own."""
    found = {flag: REFUSED[flag] for flag in given if flag in REFUSED and flag not in known}
    for gap in GAPS:
        for flag, values in gap.values.items():
            found |= {f"{flag} {value}": gap for value in given.get(flag, ()) if value in values}
    return found


def explain_unsupported(found: Mapping[str, Gap]) -> list[str]:
    """A line for each gap."""
    lines = {gap.what: gap.instead for gap in found.values()}
    return [
        f"{', '.join(flag for flag, gap in found.items() if gap.what == what)} ({what}): {instead}"
        for what, instead in lines.items()
    ]


def refuse_unsupported(given: Given, known: Container[str] = ()) -> None:
    """Raises one ValueError for them all."""
    if lines := explain_unsupported(unsupported(given, known)):
        raise ValueError("\n  ".join(["mindspeed_npu lacks these flags of MindSpeed:", *lines]))
