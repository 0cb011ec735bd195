"""The flags of Megatron, MindSpeed and MindSpeed-LLM that the check knows and does not follow.

MindSpeed's own come from the adaptor, which refuses them.
"""

from dataclasses import dataclass

from conformance.job.catalog import MODELLED
from mindspeed_npu.megatron.flags.idle import IDLE
from mindspeed_npu.megatron.flags.refused import GAPS


def _flags(names: str) -> list[str]:
    return [f"--{name}" for name in names.split()]


# Passed over: data, logging, schedule, launch and initialization, and fused kernels that the check never selects.

PASSED_SWITCHES = _flags("""
    mock-data no-mmap-bin-files no-shared-storage eod-mask-loss no-create-attention-mask-in-dataloader
    is-instruction-dataset is-pairwise-dataset trust-remote-code no-data-sharding
    no-pad-to-seq-lengths full-shuffle-instruction-dataset no-shuffle legacy-tokenizer
    log-throughput log-params-norm log-num-zeros-in-grad log-progress log-timers-to-tensorboard log-straggler
    log-memory-to-tensorboard log-world-size-to-tensorboard log-validation-ppl-to-tensorboard log-energy
    log-batch-size-to-tensorboard no-log-loss-scale-to-tensorboard no-barrier-with-level-1-timing no-one-logger
    moe-per-layer-logging profile use-pytorch-profiler record-memory-history
    finetune no-load-optim no-load-rng no-save-optim no-save-rng exit-on-missing-checkpoint async-save
    auto-detect-ckpt-format ckpt-fully-parallel-save ckpt-fully-parallel-load no-ckpt-fully-parallel-save
    ckpt-assume-constant-structure use-dist-ckpt override-opt_param-scheduler override-opt-param-scheduler
    use-checkpoint-opt_param-scheduler use-checkpoint-opt-param-scheduler
    skip-train exit-signal-handler manual-gc no-manual-gc-eval decrease-batch-size-if-needed adlr-autoresume
    no-check-for-nan-in-loss-and-grad check-for-large-grads check-for-spiky-loss enable-ft-package
    use-mcore-models use-cpu-initialization no-initialization init-method-xavier-uniform data-parallel-random-init
    deterministic-mode use-deter-comp no-position-embedding enable-experimental
    no-masked-softmax-fusion no-bias-gelu-fusion no-bias-swiglu-fusion no-bias-dropout-fusion no-rope-fusion
    no-persist-layer-norm no-async-tensor-model-parallel-allreduce no-overlap-p2p-communication
    use-persistent-ckpt-worker load-main-params-from-ckpt load-checkpoint-loosely
    no-use-tokenizer-model-from-checkpoint-args enable-hf2mg-convert enable-mg2hf-convert no-chat-template
    full-validation multiple-validation-sets allow-ambiguous-pad-tokens mmap-warmup fim-data no-pad-vocab-size
    calc-ft-timeouts disable-straggler-on-startup run-workload-inspector-server nvtx-ranges record-shapes
""")
PASSED_WITH_VALUES = _flags("""
    data-path train-data-path valid-data-path test-data-path data-cache-path data-args-path data-impl split
    dataloader-type num-workers num-dataset-builder-threads prompt-type pad-to-multiple-of stage
    tokenizer-type tokenizer-model tokenizer-kwargs tokenizer-padding-side vocab-file
    merge-file vocab-extra-ids make-vocab-size-divisible-by max-position-embeddings
    log-interval logging-level timing-log-level timing-log-option tensorboard-dir tensorboard-log-interval
    tensorboard-queue-size wandb-project wandb-exp-name wandb-save-dir wandb-entity profile-ranks
    profile-step-start profile-step-end memory-snapshot-path
    save load save-interval save-retain-interval pretrained-checkpoint ckpt-step dist-ckpt-strictness
    train-iters train-samples eval-iters eval-interval exit-interval exit-duration-in-mins rampup-batch-size
    lr min-lr lr-decay-style lr-decay-iters lr-decay-samples lr-warmup-fraction lr-warmup-iters lr-warmup-samples
    lr-warmup-init lr-wsd-decay-style lr-wsd-decay-iters lr-wsd-decay-samples decoupled-lr decoupled-min-lr
    start-weight-decay end-weight-decay weight-decay-incr-style
    loss-scale initial-loss-scale min-loss-scale loss-scale-window hysteresis
    seed init-method-std embedding-init-method-std manual-gc-interval empty-unused-memory-level rerun-mode
    check-weight-hash-across-dp-replicas-interval distributed-backend distributed-timeout-minutes local-rank
    nccl-communicator-config-path cp-comm-type
    per-split-data-args-path object-storage-cache-path mid-level-dataset-surplus chat-template special-tokens
    enable-thinking model-type-hf mg-save-dir hf-save-dir override-ckpt-iteration dist-ckpt-workers async-strategy
    step-batch-size-schedule iterations-to-skip train-sync-interval start-eval-at-iter max-tokens-to-oom
""")
PASSED_SWITCHES += [flag for flag, row in IDLE.items() if row.is_switch(flag)]
PASSED_WITH_VALUES += [flag for flag, row in IDLE.items() if not row.is_switch(flag)]
PASSED_FAMILIES = tuple(
    _flags("""
        lr- log- wandb- tensorboard- profile- tokenizer- tiktoken- dataloader- eval- exit- one-logger- inprocess-
        save- ckpt- async-ckpt- non-persistent- fim- app-tag- adlr- straggler- flight-recorder- pytorch-profiler-
    """)
)


@dataclass(frozen=True)
class Effect:
    reason: str
    changes_computation: bool
    is_switch: bool


def _group(reason: str, *, changes: bool, switches: str = "", with_values: str = "") -> dict[str, Effect]:
    return {flag: Effect(reason, changes, flag in _flags(switches)) for flag in _flags(f"{switches} {with_values}")}


# With these, the layers need not divide evenly among the pipeline's stages.
UNEVEN_PIPELINE = _group(
    "the small model has even pipeline stages",
    changes=False,
    switches="account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split standalone-embedding-stage",
    with_values="decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers num-layer-list",
) | _group(
    "the small model has even stages and Megatron's schedules",
    changes=True,
    with_values="pipeline-model-parallel-layout pipeline-num-transformer-layers noop-layers schedules-method",
)

# These lift a rule that the job would otherwise be refused by.
RELAXING = (*UNEVEN_PIPELINE, "--unaligned-linear", "--decrease-batch-size-if-needed")

NOT_MODELLED = {
    **UNEVEN_PIPELINE,
    **_group(
        "a kernel for the same formula; the check uses the plain one",
        changes=False,
        switches="""use-fused-rotary-pos-emb-new moe-permute-fusion moe-router-fusion cross-entropy-loss-fusion
            moe-use-legacy-grouped-gemm use-fused-mlp""",
        with_values="transformer-impl attention-backend cross-entropy-fusion-impl",
    ),
    **_group(
        "it only places or schedules work",
        changes=False,
        switches="""tp-comm-overlap overlap-param-gather-with-optimizer-step no-align-param-gather no-align-grad-reduce
            ddp-pad-buckets-for-high-nccl-busbw use-tp-pp-dp-mapping disable-jit-fuser
            distribute-saved-activations no-scatter-gather-tensors-in-pipeline use-nccl-ub use-sharp""",
        with_values="""ddp-bucket-size ddp-num-buckets tp-comm-overlap-cfg tp-comm-bootstrap-backend
            microbatch-group-size-per-virtual-pipeline-stage""",
    ),
    **_group(
        "the check saves and loads a checkpoint of its own", changes=False, switches="import-mindspeed-checkpoint"
    ),
    **_group(
        "the check's sequences have one length and one causal mask",
        changes=True,
        switches="reset-position-ids reset-attention-mask variable-seq-lengths neat-pack",
        with_values="sliding-window window-size window-attn-skip-freq",
    ),
    **_group(
        "multi-latent attention is checked as plain attention",
        changes=True,
        switches="multi-latent-attention mla-mm-split mla-fa-without-pad mla-zero-memory",
        with_values="q-lora-rank kv-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim",
    ),
    **_group(
        "the small model has no multi-token prediction",
        changes=True,
        switches="mtp-mem-efficient-logits recompute-mtp-norm recompute-mtp-layer",
        with_values="mtp-num-layers mtp-loss-scaling-factor",
    ),
    **_group(
        "the check does not scale rotary positions",
        changes=True,
        switches="use-rope-scaling use-glm-rope",
        with_values="""rope-type rope-scaling-factor beta-fast beta-slow rotary-scaling-factor
            rotary-seq-len-interpolation-factor mscale mscale-all-dim low-freq-factor
            high-freq-factor original-max-position-embeddings no-rope-freq""",
    ),
    **_group(
        "stock has no 8-bit or 4-bit path without TransformerEngine, so the check runs in 16 bits",
        changes=True,
        switches="fp8-param-gather no-fp8-wgrad first-last-layers-bf16 no-use-gmm-fp8 fp4-param-gather",
        with_values="""fp8-format fp8-recipe fp8-margin fp8-interval fp8-amax-history-len fp8-amax-compute-algo
            num-layers-at-start-in-bf16 num-layers-at-end-in-bf16 fp4-format fp4-recipe""",
    ),
    **_group(
        "the check uses Megatron's top-k router",
        changes=True,
        switches="norm-topk-prob seq-aux moe-router-force-load-balancing shared-expert-gate",
        with_values="""n-group topk-group moe-input-jitter-eps moe-device-level-aux-loss-coeff moe-comm-aux-loss-coeff
            moe-router-topk-limited-devices""",
    ),
    **_group(
        "the check builds Megatron's own GPT layer and loss",
        changes=True,
        switches="""use-legacy-models openai-gelu quick-geglu qk-l2-norm qk-clip attention-output-gate post-norm
            apply-residual-connection-post-layernorm fp32-residual-connection
            apply-query-key-layer-scaling calculate-per-token-loss fp16-lm-cross-entropy lora-fusion qlora""",
        with_values="""spec hybrid-override-pattern hybrid-layer-pattern experimental-attention-variant softmax-type
            moe-latent-size activation-func-clamp-value lora-r lora-alpha lora-target-modules""",
    ),
    **_group(
        "the check cannot see the flags that this brings in",
        changes=True,
        switches="use-checkpoint-args use-mp-args-from-checkpoint-args",
        with_values="yaml-cfg",
    ),
    **_group(
        "it replaces code that the check runs",
        changes=True,
        switches="""use-precision-aware-optimizer optimizer-cpu-offload use-megatron-fsdp use-custom-fsdp
            use-torch-fsdp2 overlap-moe-expert-parallel-comm delay-wgrad-compute defer-embedding-wgrad-compute
            moe-enable-deepep use-mc2 enable-cuda-graph fine-grained-activation-offloading""",
        with_values="""main-grads-dtype main-params-dtype exp-avg-dtype exp-avg-sq-dtype optimizer-offload-fraction
            num-distributed-optimizer-instances data-parallel-sharding-strategy cuda-graph-impl
            cpu-offloading-num-layers""",
    ),
    **{
        flag: Effect(f"mindspeed_npu lacks {gap.what}", True, flag in _flags(gap.switches))
        for gap in GAPS
        for flag in gap.flags
        if flag not in MODELLED
    },
}

# Given this value, a flag of the table above does nothing.
NEUTRAL_VALUES = {
    "--mtp-num-layers": "0",
    "--num-distributed-optimizer-instances": "1",
    "--moe-zero-memory": "disable",
    "--compress-dense": "disable",
    "--transformer-impl": "local",
}
