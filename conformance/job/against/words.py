"""The command line of a small job, and which of its flags it can do without."""

import re
from collections.abc import Collection, Mapping
from itertools import takewhile

from conformance.job.against.launches import FIRST, global_batch_size, learning_rate
from conformance.job.catalog import MODELLED
from conformance.job.spec import Spec
from conformance.job.unmodelled import NOT_MODELLED, PASSED
from mindspeed_npu.megatron.features import FLAGS, written
from mindspeed_npu.megatron.flags import Effect
from mindspeed_npu.megatron.flags.optimizer import OptimizerFlags

Line = dict[str, list[str]]

_OPTIONS = {written(name): name for name in FLAGS}
_SIZES = """
    tensor-model-parallel-size pipeline-model-parallel-size num-layers hidden-size ffn-hidden-size num-attention-heads
    kv-channels seq-length micro-batch-size attention-dropout hidden-dropout
"""
_LATENT_SIZES = "q-lora-rank kv-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim"
# MindSpeed-LLM's spellings of sizes.
_SPELLINGS = {
    "--moe-intermediate-size": "--moe-ffn-hidden-size",
    "--n-group": "--moe-router-num-groups",
    "--topk-group": "--moe-router-group-topk",
    "--qk-rope-head-dim": "--qk-pos-emb-head-dim",
    "--qk-nope-head-dim": "--qk-head-dim",
}
# Megatron's own switches that change no value.
SCHEDULES = ("--overlap-param-gather", "--overlap-grad-reduce", "--use-distributed-optimizer", "--sequence-parallel")
# Several buckets even in a small model, as there are at full size.
_BUCKET_SIZE = 20_000


def small_line(job: Spec, small: Spec, passed: Mapping[str, list[str]]) -> Line:
    """The user's own flags, with each value that shrinking changed."""
    line = {flag: values for flag, values in passed.items() if flag not in _SPELLINGS}
    sizes = _SIZES + (_LATENT_SIZES if small.is_latent else "")
    sizes += " moe-ffn-hidden-size moe-router-topk" if small.experts else ""
    needed = [f"--{name}" for name in sizes.split()]
    for flag in [*(flag for flag in passed if flag in MODELLED), *needed]:
        name = _SPELLINGS.get(flag, flag)
        value = _value(small, name)
        if flag in needed or flag in _SPELLINGS or value != _value(job, name):
            line[flag] = [] if value is True else [_written(value)]
            if value is None or value is False or value == "":
                del line[flag]
    _place_layers(small, line)
    if small.shared_ffn and "--n-shared-experts" in line:
        line["--n-shared-experts"] = [str(small.shared_ffn // small.expert_ffn)]
    is_rotary = small.gpt["position_embedding_type"] == "rope"
    own = {
        "--max-position-embeddings": max(small.positions * is_rotary, small.sequence),
        "--global-batch-size": global_batch_size(small),
        # This tokenizer adds one, for the end of a document.
        "--tokenizer-type": "NullTokenizer",
        "--vocab-size": small.vocabulary - 1,
        "--make-vocab-size-divisible-by": 1,
        "--train-iters": FIRST.last_step,
        "--lr": learning_rate(small),
        "--lr-decay-style": "constant",
        "--eval-iters": 0,
        "--num-workers": 0,
        "--ckpt-format": small.checkpoint_format,
        **({"--ddp-bucket-size": _BUCKET_SIZE} if "--overlap-grad-reduce" in line else {}),
    }
    switches = ["--mock-data", *["--eod-mask-loss"] * small.packed]
    # Stock restarts positions with each document. Rotary attention cannot tell, so there the user's choice stays.
    switches += ["--reset-position-ids"] * (small.packed and not is_rotary)
    return {**line, **{flag: [str(value)] for flag, value in own.items()}, **{flag: [] for flag in switches}}


def words_of(line: Line) -> tuple[str, ...]:
    return tuple(word for flag, values in line.items() for word in (flag, *values))


def without(line: Line, flags: Collection[str]) -> Line:
    """Also without the flags that need those, or only tune them."""
    gone = set(flags)
    # Such as --coc-fused-kernel, of --use-ascend-coc.
    stems = tuple(f"--{flag.removeprefix('--').removeprefix('use-').removeprefix('ascend-')}-" for flag in flags)
    if gone & {"--overlap-grad-reduce", "--use-distributed-optimizer"}:
        gone.add("--overlap-param-gather")
    for flag in line:
        needs = FLAGS[_OPTIONS[flag]].needs if flag in _OPTIONS else ()
        if any(written(name) in flags for name in needs) or flag.startswith(stems):
            gone.add(flag)
    return {flag: values for flag, values in line.items() if flag not in gone}


def features(line: Line, passed: Collection[str]) -> list[str]:
    """The user's flags without which the job is the same model on the same data. MindSpeed's come first."""

    def is_mindspeeds(flag: str) -> bool:
        if flag in _OPTIONS:
            return FLAGS[_OPTIONS[flag]].effect not in (Effect.MODEL, Effect.DATA)
        return all(flag not in table for table in (MODELLED, PASSED, NOT_MODELLED))

    return [
        *(flag for flag in line if flag in passed and is_mindspeeds(flag)),
        *(flag for flag in (*SCHEDULES, "--transformer-impl") if flag in line and line[flag] != ["local"]),
    ]


def is_of_optimizer(flag: str) -> bool:
    return _OPTIONS.get(flag, "") in vars(OptimizerFlags) or bool(re.search(r"optimizer|\bparam\b|adam|master", flag))


def storing_state(line: Line, passed: Collection[str]) -> list[str]:
    """MindSpeed's features that may store the optimizer's state their own way, and leave the model as it is."""
    return [flag for flag in features(line, passed) if is_of_optimizer(flag) and flag not in SCHEDULES]


def _value(job: Spec, flag: str) -> object:
    group, _, key = MODELLED[flag].target.rpartition(".")
    holder = getattr(job, group) if group else job
    return holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)


def _written(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).replace(" ", "")


def _place_layers(small: Spec, line: Line) -> None:
    if small.pp == 1:
        line.pop("--schedules-method", None)
    if small.virtual_stages == 1:
        line.pop("--num-virtual-stages-per-pipeline-rank", None)
        line.pop("--num-layers-per-virtual-pipeline-stage", None)
    elif "--num-layers-per-virtual-pipeline-stage" in line:
        line["--num-layers-per-virtual-pipeline-stage"] = [str(small.chunk_layers)]
    if small.experts and int(line.get("--first-k-dense-replace", ["0"])[0]) > 0:
        line["--first-k-dense-replace"] = [str(len(list(takewhile(lambda has: not has, small.moe_layers))))]
        line["--moe-layer-freq"] = ["1"]
    for flag, values in line.items():
        # A count of layers that we do not follow must still fit a chunk.
        if flag.endswith("-num-layers") and flag not in MODELLED and values and values[0].isdecimal():
            line[flag] = [str(min(int(values[0]), small.chunk_layers))]
