"""The flags of Megatron that the check knows and does not follow. MindSpeed's are in the table of features."""

from dataclasses import dataclass


def _flags(names: str) -> list[str]:
    return [f"--{name}" for name in names.split()]


# Passed over: data, logging, schedule, launch and initialization, and fused kernels that the check never selects.

PASSED_SWITCHES = _flags("""
    mock-data reset-position-ids no-mmap-bin-files eod-mask-loss no-create-attention-mask-in-dataloader no-data-sharding
    legacy-tokenizer log-throughput log-params-norm log-num-zeros-in-grad log-progress log-timers-to-tensorboard
    log-straggler log-memory-to-tensorboard log-world-size-to-tensorboard log-validation-ppl-to-tensorboard log-energy
    log-batch-size-to-tensorboard no-log-loss-scale-to-tensorboard no-barrier-with-level-1-timing no-one-logger
    moe-per-layer-logging profile use-pytorch-profiler record-memory-history no-load-rng no-save-rng
    exit-on-missing-checkpoint auto-detect-ckpt-format ckpt-fully-parallel-save no-ckpt-fully-parallel-save
    ckpt-assume-constant-structure use-dist-ckpt override-opt_param-scheduler override-opt-param-scheduler
    use-checkpoint-opt_param-scheduler use-checkpoint-opt-param-scheduler skip-train exit-signal-handler manual-gc
    no-manual-gc-eval decrease-batch-size-if-needed adlr-autoresume no-check-for-nan-in-loss-and-grad
    check-for-large-grads check-for-spiky-loss enable-ft-package use-mcore-models use-cpu-initialization
    no-initialization init-method-xavier-uniform data-parallel-random-init deterministic-mode no-position-embedding
    enable-experimental no-masked-softmax-fusion no-rope-fusion no-persist-layer-norm
    no-async-tensor-model-parallel-allreduce no-overlap-p2p-communication no-use-tokenizer-model-from-checkpoint-args
    full-validation multiple-validation-sets allow-ambiguous-pad-tokens fim-data
    no-pad-vocab-size calc-ft-timeouts disable-straggler-on-startup run-workload-inspector-server nvtx-ranges
    record-shapes
""")
PASSED_WITH_VALUES = _flags("""
    data-path train-data-path valid-data-path test-data-path data-cache-path data-args-path split
    dataloader-type num-workers num-dataset-builder-threads tokenizer-type tokenizer-model tokenizer-kwargs vocab-file
    merge-file vocab-extra-ids make-vocab-size-divisible-by log-interval logging-level timing-log-level
    timing-log-option tensorboard-dir tensorboard-log-interval tensorboard-queue-size wandb-project wandb-exp-name
    wandb-save-dir wandb-entity profile-ranks profile-step-start profile-step-end memory-snapshot-path save load
    save-interval save-retain-interval ckpt-step dist-ckpt-strictness train-iters train-samples eval-iters eval-interval
    exit-interval exit-duration-in-mins rampup-batch-size lr min-lr lr-decay-style lr-decay-iters lr-decay-samples
    lr-warmup-fraction lr-warmup-iters lr-warmup-samples lr-warmup-init lr-wsd-decay-style lr-wsd-decay-iters
    lr-wsd-decay-samples start-weight-decay end-weight-decay weight-decay-incr-style initial-loss-scale min-loss-scale
    loss-scale-window hysteresis seed init-method-std embedding-init-method-std manual-gc-interval
    empty-unused-memory-level rerun-mode check-weight-hash-across-dp-replicas-interval distributed-backend
    distributed-timeout-minutes local-rank nccl-communicator-config-path per-split-data-args-path
    object-storage-cache-path mid-level-dataset-surplus chat-template special-tokens override-ckpt-iteration
    dist-ckpt-workers async-strategy short-seq-prob mask-prob s3-cache-path config-logger-dir local_rank
    step-batch-size-schedule iterations-to-skip train-sync-interval start-eval-at-iter max-tokens-to-oom
    persistent-save-interval non-persistent-save-interval
""")
PASSED = (*PASSED_SWITCHES, *PASSED_WITH_VALUES)
# Of all flags that the check does not follow, these take several values.
LISTS = _flags("""
    spec rampup-batch-size profile-ranks iterations-to-skip tiktoken-special-tokens special-tokens tokenizer-kwargs
    hierarchical-context-parallel-sizes
""")
PASSED_FAMILIES = tuple(
    _flags("""
        log- wandb- tensorboard- profile- tokenizer- tiktoken- dataloader- eval- exit- one-logger- inprocess-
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


# These lift a rule that the job would otherwise be refused by.
RELAXING = ("--pipeline-model-parallel-layout", "--decrease-batch-size-if-needed")

NOT_MODELLED = {
    **_group(
        "the small model has Megatron's plain stages and groups",
        changes=True,
        with_values="pipeline-model-parallel-layout hierarchical-context-parallel-sizes",
    ),
    **_group(
        "the check's optimizer has one learning rate, and its masters start from the weights",
        changes=True,
        switches="load-main-params-from-ckpt moe-use-upcycling",
        with_values="decoupled-lr decoupled-min-lr",
    ),
    **_group(
        "a kernel for the same formula; the check uses the plain one",
        changes=False,
        switches="""cross-entropy-loss-fusion disable-bf16-reduced-precision-matmul use-fused-mlp""",
        with_values="transformer-impl attention-backend",
    ),
    **_group(
        "it only places or schedules work",
        changes=False,
        switches="""overlap-param-gather-with-optimizer-step no-align-param-gather no-align-grad-reduce
            ddp-pad-buckets-for-high-nccl-busbw use-tp-pp-dp-mapping disable-jit-fuser
            distribute-saved-activations no-scatter-gather-tensors-in-pipeline use-nccl-ub use-sharp
            overlap-p2p-communication-warmup-flush use-ring-exchange-p2p no-gradient-reduce-div-fusion
            no-clone-scatter-output-in-embedding disable-gloo-process-groups""",
        with_values="""ddp-bucket-size ddp-num-buckets tp-comm-overlap-cfg tp-comm-bootstrap-backend
            microbatch-group-size-per-virtual-pipeline-stage""",
    ),
    **_group(
        "the check saves and loads a checkpoint of its own, in one go",
        changes=False,
        switches="import-mindspeed-checkpoint async-save ckpt-fully-parallel-load use-persistent-ckpt-worker",
    ),
    **_group("the check's layers all have the same positions", changes=True, with_values="no-rope-freq"),
    **_group(
        "it needs TransformerEngine",
        changes=True,
        switches="fp8-param-gather fp4-param-gather",
        with_values="fp4-format fp4-recipe",
    ),
    **_group(
        "the check's routers draw no random numbers",
        changes=True,
        switches="moe-router-force-load-balancing",
        with_values="moe-input-jitter-eps",
    ),
    **_group(
        "the check builds Megatron's own GPT layer and loss",
        changes=True,
        switches="""use-legacy-models openai-gelu quick-geglu qk-l2-norm qk-clip log-max-attention-logit
            attention-output-gate apply-residual-connection-post-layernorm fp32-residual-connection
            apply-query-key-layer-scaling fp16-lm-cross-entropy""",
        with_values="""spec hybrid-override-pattern hybrid-layer-pattern experimental-attention-variant softmax-type
            moe-latent-size activation-func-clamp-value""",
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
            moe-enable-deepep enable-cuda-graph fine-grained-activation-offloading""",
        with_values="""main-grads-dtype main-params-dtype exp-avg-dtype exp-avg-sq-dtype optimizer-offload-fraction
            num-distributed-optimizer-instances data-parallel-sharding-strategy cuda-graph-impl
            cpu-offloading-num-layers""",
    ),
}

# Given this value, a flag of the table above does nothing.
NEUTRAL_VALUES = {
    "--num-distributed-optimizer-instances": "1",
    "--transformer-impl": "local",
}
