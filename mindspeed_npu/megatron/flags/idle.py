"""Flags that pick a schedule, a kernel or a tool that we lack. They change no value, so they do not stop a job."""

import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

Given = Mapping[str, Sequence[str]]

_logger = logging.getLogger("mindspeed_npu")
_announced: set[str] = set()


@dataclass(frozen=True)
class Row:
    what: str
    # Names without their dashes, separated by white space.
    switches: str = ""
    with_values: str = ""

    @property
    def flags(self) -> list[str]:
        return [f"--{name}" for name in f"{self.switches} {self.with_values}".split()]

    def is_switch(self, flag: str) -> bool:
        return flag.removeprefix("--") in self.switches.split()


@dataclass(frozen=True)
class Idle(Row):
    saves_memory: bool = False
    is_megatrons: bool = False
    # For flags that do act in some jobs.
    when: Callable[[Given], bool] = lambda _: True


ROWS = (
    Idle("MindSpeed's own modes", "jit-compile enable-share-memory", "te-gmm-mode optimization-level ai-framework"),
    Idle("FP8's cache and self-checks", "fp8-reuse-quantized-weight te-comparison-with-cpu te-comparison-with-bf16"),
    Idle("other kernels of AdamW", with_values="optimizer-selection"),
    Idle(
        "the NPU's profiler and counters",
        """profile-with-cpu profile-with-stack profile-with-memory profile-record-shapes profile-data-simplification
        op-cal-tflops npu-datadump print-expert-load use-wandb""",
        "profile-level profile-save-path profile-export-type",
    ),
    Idle(
        "HCCL's buffers and modes for each group",
        "hccl-group-buffer-adaptive aiqos aiqos-enable-roce",
        "hccl-group-buffer hccl-ep-group-buffer-adaptive-factor hccl-op-mode aiqos-mode aiqos-schedule",
    ),
    Idle(
        "recovery from faults",
        """enable-high-availability enable-optimizer-state-local-copy enable-hbmfault-repair enable-worker-reboot
        distributed-optimizer-no-replica""",
    ),
    Idle(
        "CoC and other overlaps of tensor parallelism",
        """use-ascend-coc coc-fused-kernel enable-overlap-ag-with-matmul enable-overlap-matmul-with-rs
        enable-backward-overlap-ag-with-matmul mla-up-proj-tp-overlap""",
        "coc-mode coc-parallel-num",
    ),
    Idle(
        "settings of the attention operator",
        "use-fusion-attn-v2 mla-fa-without-pad mla-fa-divide-qk use-fused-rotary-pos-emb-new",
        "shape-order sparse-mode padded-base-length attention-mask-type cp-attention-mask-type",
    ),
    Idle(
        "kernels and overlaps of context parallelism",
        """use-cp-send-recv-overlap use-fused-ring-attention-update megatron-cp-in-bnsd use-ulysses-allgather-kv
        kv-head-repeat-before-uly-alltoall attention-mask-on-cpu adaptive-cp-without-coarse
        adaptive-cp-dynamic-attn-mask adaptive-cp-only-reschedule""",
        "cp-window-size context-parallel-kv-cache-policy context-parallel-cache-interval",
    ),
    Idle(
        "context parallelism at size 1",
        with_values="context-parallel-algo ulysses-degree-in-cp",
        when=lambda given: list(given.get("--context-parallel-size", ["1"])) == ["1"],
    ),
    Idle(
        "preparing data, which is done before training",
        "pack streaming split-sentences keep-newlines overwrite-cache",
        """workers n-subs enable-thinking reasoning-effort drop-thinking map-keys datasets dataset-dir dataset-impl
        hf-datasets-params interleave-probs mix-strategy max-samples cache-dir script-data-dir pad-vocab-size-to
        reward-tokens merge-group-keys""",
    ),
    Idle(
        "inference and evaluation",
        """hf-chat-template use-kv-cache greedy no-chat-template broadcast alternative-prompt origin-postprocess
        chain-of-thought""",
        """task top-p top-k temperature max-length max-new-tokens add-eos-token history-turns task-data-path
        evaluation-batch-size instruction-template eval-language max-eval-samples""",
    ),
    Idle(
        "converting weights, which is done outside training",
        "only-convert-last-checkpoint save-layer-by-layer",
        "model-type-hf hf-save-dir hf-cfg-dir",
    ),
    Idle(
        "TransformerEngine's kernels and overlaps",
        "tp-comm-overlap moe-router-fusion moe-use-legacy-grouped-gemm",
        is_megatrons=True,
        when=lambda _: not find_spec("transformer_engine"),
    ),
    Idle(
        "TransformerEngine's cross entropy",
        with_values="cross-entropy-fusion-impl",
        is_megatrons=True,
        when=lambda given: "te" in given["--cross-entropy-fusion-impl"] and not find_spec("transformer_engine"),
    ),
    Idle("latent attention's up-projections in four parts", "mla-mm-split"),
    Idle("the output layer in slices", with_values="output-layer-slice-num"),
    Idle("what MindSpeed-LLM never reads", "skip-bias-add"),
    Idle(
        "other schedules of the experts",
        """moe-fb-overlap moe-hierarchical-alltoallv moe-alltoall-mc2 use-pipe-experts pipe-experts-multi-stream
        balanced-moe-experts enable-expert-placement enable-fine-grained-expert-placement""",
        """pipe-experts-multi-data balanced-moe-hot-expert-num trans-hot-expert-group-num expert-placement-freq
        fine-grained-expert-placement-thre""",
    ),
    Idle(
        "DualPipeV and other schedules of the pipeline",
        "dualpipev-dw-detach use-nanopipe recompute-in-advance",
        "schedules-method",
    ),
    Idle(
        "other orders of communication",
        """optimize-send-recv-comm optimize-vpp-send-recv-comm optimize-p2p-comm reset-bucket-group-order
        async-log-allreduce""",
        "optimize-recomp-communication-level optimize-recomp-communication-status param-and-grad-buffer-pad",
    ),
    Idle(
        "swapping",
        """swap-attention smart-swap swap-layer-input adaptive-recompute-device-swap use-nanopipe-swap
        moe-unperm2-mem-optim-swap mla-swap-core-attn-out memory-fragmentation""",
        "swap-modules virtual-optimizer",
        saves_memory=True,
    ),
    Idle(
        "other kinds of recompute and compression",
        """moe-adaptive-recompute-activation moe-unperm2-mem-optim mla-zero-memory recompute-mla-up-proj
        recompute-mtp-norm recompute-mtp-layer recompute-in-bubble""",
        """adaptive-recompute-device-size adaptive-recompute-profiling-step moe-adaptive-recompute-activation-scale
        moe-zero-memory moe-zero-memory-num-layers compress-dense recompute-module-list""",
        saves_memory=True,
    ),
    Idle("losses in less memory", "mtp-mem-efficient-logits", "loss-compute-mode loss-chunk-size", saves_memory=True),
)
IDLE = {flag: row for row in ROWS for flag in row.flags}
# With these values a flag is off in MindSpeed too.
_OFF = (["disable"], ["default"])


def idle_among(given: Given) -> list[str]:
    return [flag for flag, values in given.items() if flag in IDLE and IDLE[flag].when(given) and values not in _OFF]


def describe_idle(flags: Sequence[str]) -> str:
    saving = [flag for flag in flags if IDLE[flag].saves_memory]
    memory = f"In MindSpeed, {', '.join(saving)} would have saved memory" if saving else "None would have saved memory"
    return f"these flags have no effect here, and change no value: {', '.join(flags)}. {memory}"


def announce_idle(given: Given) -> None:
    """A script's flags are met at the import and again in its parser, and are listed once."""
    if flags := [flag for flag in idle_among(given) if flag not in _announced]:
        _announced.update(flags)
        announce(f"mindspeed_npu: {describe_idle(flags)}", logging.WARNING)


def announce(message: str, level: int = logging.INFO) -> None:
    """On rank 0. At start-up, logging may not be set up yet."""
    dist = sys.modules.get("torch.distributed")
    if (str(dist.get_rank()) if dist and dist.is_initialized() else os.environ.get("RANK", "0")) != "0":
        return
    if _logger.hasHandlers():
        _logger.log(level, message)
    else:
        print(message, file=sys.stderr)
