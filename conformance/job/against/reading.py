"""Reads a job for MindSpeed to run. What our own package lacks or refuses does not count against it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.job import unmodelled
from conformance.job.against.words import storing_state
from conformance.job.catalog import MODELLED
from conformance.job.describe import describe, without_spelled_sizes
from conformance.job.errors import ImpossibleJob
from conformance.job.flags import Flags, sort_flags
from conformance.job.launch import read_launch
from conformance.job.layouts import choose_layouts
from conformance.job.rules import problems_of
from conformance.job.shell.unresolved import is_resolved
from conformance.job.shrink import shrink
from conformance.job.spec import Spec
from mindspeed_npu.megatron.features import FLAGS
from mindspeed_npu.megatron.flags import Effect
from mindspeed_npu.megatron.flags.idle import IDLE, describe_idle, idle_among
from mindspeed_npu.megatron.flags.refused import REFUSED

PROGRAM = "pretrain_gpt.py"
# Each rank is started about ten times, so more are used only if the job's axes need them.
FEW_RANKS = 4
# Buffers pad each parameter to this or a part of it. A model that needs no padding must need none when it is small.
_ALIGNMENT = 128


def _flags(names: str) -> list[str]:
    return [f"--{name}" for name in names.split()]


# Of the flags that `job` passes over, those that pick code which the small job runs.
_PICK_CODE = _flags("""
    use-mcore-models use-cpu-initialization deterministic-mode no-position-embedding no-masked-softmax-fusion
    no-rope-fusion no-persist-layer-norm no-async-tensor-model-parallel-allreduce no-overlap-p2p-communication
    no-create-attention-mask-in-dataloader no-check-for-nan-in-loss-and-grad manual-gc no-ckpt-fully-parallel-save
    ckpt-assume-constant-structure log-params-norm log-num-zeros-in-grad variable-seq-lengths enable-experimental
""")
# The rows of idle flags for tools, data and conversion, which would read or write the user's files.
_TOOLS = [IDLE[flag] for flag in _flags("profile-level workers task model-type-hf aiqos")]
_NEEDS_A_SERVICE = IDLE["--enable-high-availability"]
# We lack these, but they should change no value beyond rounding.
_KEEP_VALUES = _flags("""
    optimization-level unaligned-linear use-multiparameter-pipeline-model-parallel input-layernorm-in-fp32
    rmsnorm-weight-in-fp32 optimizer-selection optimizer-ema ema-decay
""")
_SET_BY_THE_CHECK = _flags("""
    finetune no-load-optim no-save-optim pretrained-checkpoint loss-scale ddp-bucket-size ddp-num-buckets async-save
    use-persistent-ckpt-worker import-mindspeed-checkpoint prof-file
""")


@dataclass(frozen=True)
class Reading:
    job: Spec
    flags: Flags
    # The flags that MindSpeed is given, with their values at full size.
    passed: dict[str, list[str]]
    # Those among them that no table here knows.
    unknown: list[str]
    small_jobs: list[Spec]
    left_out: list[str]


def read(arguments: Sequence[str], world_size: int | None, most_ranks: int) -> Reading:
    """Raises JobError if the job cannot be read, or if Megatron would refuse it."""
    launch = read_launch(arguments, os.environ)
    flags = sort_flags(launch.words, launch.notes)
    flags.unresolved[:0] = launch.unresolved
    flags.refusals.clear()
    if idle := idle_among(flags.given):
        flags.notes.remove(describe_idle(idle))
    if launch.program and Path(launch.program).name != PROGRAM:
        flags.leave_out(launch.program, f"the check runs {PROGRAM}", changes=True)
    _leave_out_incomparable(flags)
    job = _described(flags, world_size or launch.world_size())
    unknown = [flag for flag in flags.not_modelled if is_resolved(flag) and flag in flags.given and _is_unknown(flag)]
    passed = _passed(job, flags, unknown)
    layouts, missing = choose_layouts(job, min(most_ranks, FEW_RANKS))
    if missing or len(layouts) > 1:
        layouts, missing = choose_layouts(job, most_ranks)
    layouts.sort(key=lambda layout: layout.world_size > FEW_RANKS)
    if layouts[0].world_size > FEW_RANKS:
        # The first goes through every phase, and most searches for a flag.
        layouts.insert(0, max(choose_layouts(job, 2)[0], key=lambda layout: (layout.dp // layout.cp, layout.ep)))
    axes = ", ".join(map(" x ".join, missing))
    left_out = [f"the axes that need more ranks than {most_ranks} ({axes})"] if missing else []
    return Reading(job, flags, passed, unknown, [_shrunk(job, layout, passed) for layout in layouts], left_out)


def _leave_out_incomparable(flags: Flags) -> None:
    reasons = {flag: "stock Megatron has no FP8 here to compare with" for flag in flags.given if "--fp8-" in flag}
    if flags.values.get("experts") and max(flags.values.get(axis, 1) for axis in ("tp", "cp")) > 1:
        reasons["--calculate-per-token-loss"] = "Megatron's balance losses then shrink with the layout, and ours do not"
    for flag in [flag for flag in flags.modelled if flag in reasons]:
        flags.modelled.remove(flag)
        flags.values.pop(MODELLED[flag].target)
        flags.leave_out(flag, reasons[flag], changes=True)


def _described(flags: Flags, world_size: int | None) -> Spec:
    try:
        job = describe(flags, world_size)
    except ImpossibleJob:
        # Our features may exclude each other where MindSpeed's do not. Their values then reach it as they are.
        features = [f"options.{name}" for name, flag in FLAGS.items() if flag.effect not in (Effect.MODEL, Effect.DATA)]
        flags.values = {target: value for target, value in flags.values.items() if target not in features}
        job = describe(flags, world_size)
    of_stock = problems_of(replace(job, options=job.options.baseline()), flags)
    if problems := [problem for problem in problems_of(job, flags) if problem in of_stock]:
        raise ImpossibleJob("\n".join([*problems, *flags.unresolved]), flags.partial)
    return without_spelled_sizes(job)


def _is_unknown(flag: str) -> bool:
    return all(flag not in table for table in (MODELLED, IDLE, REFUSED, unmodelled.NOT_MODELLED))


def _passed(job: Spec, flags: Flags, unknown: Sequence[str]) -> dict[str, list[str]]:
    """Also moves these flags to the report's list of those that were followed."""
    unfollowed = {name.partition(" ")[0]: name for name in flags.not_modelled}
    window = [flags.given.get(f"--{side}-tockens", [default])[0] for side, default in (("pre", "65536"), ("next", "0"))]
    is_causal = window[0].isdecimal() and int(window[0]) >= job.sequence and window[1] == "0"
    harmless = [*_KEEP_VALUES, *unknown, *(_flags("pre-tockens next-tockens") if is_causal else ())]
    passed = {}
    for flag, values in flags.given.items():
        if flag in _SET_BY_THE_CHECK or not all(map(is_resolved, values)):
            continue
        if flag in unfollowed:
            is_passed = flag in harmless or not flags.not_modelled[unfollowed[flag]].changes_computation
        elif IDLE.get(flag) is _NEEDS_A_SERVICE:
            flags.passed_over.remove(flag)
            flags.leave_out(flag, "it needs a cluster's services", changes=True)
            continue
        else:
            is_idle = flag in IDLE and IDLE[flag] not in _TOOLS
            is_passed = is_idle or flag in (*flags.modelled, *_PICK_CODE, *unmodelled.NEUTRAL_VALUES)
            is_passed |= job.packed and flag == "--reset-position-ids"
        if is_passed:
            passed[flag] = values
            flags.not_modelled.pop(unfollowed.get(flag, ""), None)
    flags.modelled = list(dict.fromkeys([*flags.modelled, *passed]))
    flags.passed_over = [flag for flag in flags.passed_over if flag not in passed]
    return passed


def _shrunk(job: Spec, layout: Spec, passed: dict[str, list[str]]) -> Spec:
    has_two_chunks = "--schedules-method" in passed and layout.pp > 1
    job = replace(job, virtual_stages=2) if has_two_chunks else job
    if job.config.get("recompute_method") == "uniform" and job.config.get("recompute_num_layers") == 1:
        # Every layer is then recomputed alike, so a chunk needs no second one.
        job = replace(job, config={**job.config, "recompute_num_layers": None})
    if layout.pp == 1 < job.pp:
        # They only even out stages, and MindSpeed's checks of them take a pipeline for granted.
        job, layout = (replace(each, options=replace(each.options, noop_layers=None)) for each in (job, layout))
    small = shrink(job, layout)
    if has_two_chunks:
        small = replace(small, virtual_stages=1, other_arguments={"schedules_method": passed["--schedules-method"][0]})
    if job.distributed and storing_state(passed, passed) and job.hidden % _ALIGNMENT == 0 == _ALIGNMENT % small.heads:
        is_square = small.hidden == small.heads * small.head_size
        small = replace(small, hidden=_ALIGNMENT, head_size=_ALIGNMENT // small.heads if is_square else small.head_size)
        if job.config.get("qk_layernorm") and not job.is_latent and job.head_size % _ALIGNMENT == 0:
            small = replace(small, head_size=_ALIGNMENT)
    if small.shared_ffn and "--n-shared-experts" in passed:
        small = replace(small, shared_ffn=small.expert_ffn * min(job.shared_ffn // job.expert_ffn, 2))
    # The two sides would draw other masks.
    return replace(small, config={**small.config, "hidden_dropout": 0.0, "attention_dropout": 0.0})
