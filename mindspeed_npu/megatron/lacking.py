"""The flags of MindSpeed that we lack, by what they stand for. No version of Megatron defines any of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Gap:
    what: str
    # What a run loses when the flags are left out: "nothing" that a training step sees, only "speed" or memory, or
    # the "same computation".
    loses: Literal["nothing", "speed", "same computation"]
    instead: str | None = None
    # Names without their dashes, separated by white space.
    switches: str = ""
    with_values: str = ""

    @property
    def flags(self) -> list[str]:
        return [f"--{name}" for name in f"{self.switches} {self.with_values}".split()]


GAPS = (
    Gap(
        "MindSpeed's own modes",
        "nothing",
        "leave out: every feature here is off until its flag is given",
        "jit-compile",
        "optimization-level moe-model-type ai-framework",
    ),
    Gap(
        "MindSpeed's tokenizer",
        "nothing",
        "use --tokenizer-type HuggingFaceTokenizer --tokenizer-model PATH",
        "tokenizer-not-use-fast",
        "tokenizer-name-or-path",
    ),
    Gap(
        "the NPU's profiler and counters",
        "nothing",
        "use torch_npu.profiler in the script",
        "profile-with-cpu profile-with-stack profile-with-memory profile-record-shapes op-cal-tflops npu-datadump",
        "profile-level profile-save-path",
    ),
    Gap(
        "HCCL buffers for each group",
        "nothing",
        "set HCCL_BUFFSIZE",
        "hccl-group-buffer-adaptive",
        "hccl-group-buffer hccl-ep-group-buffer-adaptive-factor",
    ),
    Gap(
        "recovery from faults",
        "nothing",
        switches="""enable-high-availability enable-optimizer-state-local-copy enable-hbmfault-repair
        enable-worker-reboot""",
    ),
    Gap(
        "context parallelism",
        "nothing",
        "leave out at --context-parallel-size 1; no other size works",
        """use-cp-send-recv-overlap use-fused-ring-attention-update attention-mask-on-cpu adaptive-cp-without-coarse
        adaptive-cp-dynamic-attn-mask adaptive-cp-only-reschedule adaptive-cp-manually-set-mask-list""",
        "context-parallel-algo ulysses-degree-in-cp cp-window-size cp-attention-mask-type attention-mask-type",
    ),
    Gap(
        "settings of the attention operator",
        "speed",
        "--use-flash-attn follows the model's mask and --window-size",
        "use-fusion-attn-v2",
        "shape-order sparse-mode pre-tockens next-tockens",
    ),
    Gap("fused token permutation", "speed", switches="use-fused-moe-token-permute-and-unpermute"),
    Gap(
        "other orders of communication",
        "speed",
        switches="""optimize-send-recv-comm optimize-vpp-send-recv-comm optimize-p2p-comm reset-bucket-group-order
        async-log-allreduce""",
        with_values="optimize-recomp-communication-level optimize-recomp-communication-status",
    ),
    Gap(
        "a list of stage sizes",
        "speed",
        "use --decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers",
        with_values="num-layer-list",
    ),
    Gap(
        "other pipeline layouts and schedules",
        "same computation",
        switches="""use-nanopipe use-nanopipe-swap recompute-in-advance recompute-in-bubble automated-pipeline
        automated-pipeline-perf use-multiparameter-pipeline-model-parallel""",
        with_values="noop-layers pipeline-num-transformer-layers schedules-method",
    ),
    Gap(
        "swapping and adaptive recompute",
        "same computation",
        "--compress-activation, --compress-optimizer and the recompute flags also save memory",
        """swap-attention smart-swap swap-optimizer swap-layer-input adaptive-recompute-device-swap memory-fragmentation
        moe-adaptive-recompute-activation""",
        """swap-modules swap-optimizer-times virtual-optimizer compress-dense adaptive-recompute-device-size
        adaptive-recompute-profiling-step moe-adaptive-recompute-activation-scale moe-zero-memory
        moe-zero-memory-num-layers""",
    ),
    Gap(
        "other tensor parallelism",
        "same computation",
        "--use-ascend-mc2 overlaps the collectives of Megatron's",
        """use-ascend-coc coc-fused-kernel tp-2d use-nd-matmul unaligned-linear enable-overlap-ag-with-matmul
        enable-overlap-matmul-with-rs enable-backward-overlap-ag-with-matmul""",
        "coc-mode coc-parallel-num tp-x tp-y nd1-dim1-size nd2-dim1-size",
    ),
    Gap(
        "other schedules of the experts",
        "same computation",
        "use --moe-alltoall-overlap-comm or --moe-bmm-mc2",
        """moe-fb-overlap moe-hierarchical-alltoallv moe-alltoall-mc2 moe-unperm2-mem-optim moe-unperm2-mem-optim-swap
        use-pipe-experts pipe-experts-multi-stream""",
        "pipe-experts-multi-data",
    ),
    Gap(
        "other routers",
        "same computation",
        switches="fix-router moe-no-drop moe-dynamic-padding moe-use-sinkhorn no-use-rts enable-token-rearrange-opt",
        with_values="moe-train-capacity-factor noisy-gate-policy expert-interval",
    ),
    Gap(
        "a count of shared experts",
        "same computation",
        "give their total width as --moe-shared-expert-intermediate-size",
        with_values="n-shared-experts",
    ),
    Gap(
        "other optimizers",
        "same computation",
        "--fused-adamw is the fused update here",
        "enable-zero3 layerzero optimizer-ema",
        "optimizer-selection ema-decay layerzero-config",
    ),
    Gap(
        "multi-latent attention",
        "same computation",
        switches="multi-head-latent-attention",
        with_values="qk-rope-head-dim qk-nope-head-dim",
    ),
    Gap(
        "ALiBi and YaRN",
        "same computation",
        switches="square-alibi-mask fill-neg-inf alibi-diagonal-opposite",
        with_values="""alibi-fusion-attn-type rope-scaling-type rope-scaling-mscale rope-scaling-mscale-all-dim
        rope-scaling-original-max-position-embeddings rope-scaling-beta-fast rope-scaling-beta-slow""",
    ),
    Gap("other biases", "same computation", switches="add-dense-bias skip-bias-add"),
)
_ADVICE = {
    "nothing": "leave out",
    "speed": "leave out: the computation stays the same",
    "same computation": "there is no equivalent",
}


def explain_lacking(flags: Iterable[str]) -> list[str]:
    """A line for each gap that `flags` fall into."""
    given = set(flags)
    return [
        f"{', '.join(found)} ({gap.what}): {gap.instead or _ADVICE[gap.loses]}"
        for gap in GAPS
        if (found := [flag for flag in gap.flags if flag in given])
    ]


def refuse_lacking(flags: Iterable[str]) -> None:
    """Raises one ValueError for all of `flags` that are MindSpeed's and not ours."""
    if lines := explain_lacking(flags):
        raise ValueError("\n  ".join(["mindspeed_npu lacks these flags of MindSpeed:", *lines]))
