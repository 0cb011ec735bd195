"""From a user's words to the small jobs that will be trained. Nothing here imports torch."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.job.describe import describe, without_spelled_sizes
from conformance.job.errors import ImpossibleJob
from conformance.job.features import features_of
from conformance.job.flags import Flags, sort_flags
from conformance.job.launch import Launch, read_launch
from conformance.job.layouts import axes_of, choose_layouts, name_of
from conformance.job.program import is_other_work, unchecked_options
from conformance.job.report import FlagList, JobReport, LayoutResult
from conformance.job.rules import problems_of, refused_by_0_12
from conformance.job.shrink import differences, shrink
from conformance.job.spec import Spec
from conformance.run.settings import Settings
from mindspeed_npu.megatron.flags import Effect

# Enough for experts that are both spread and replicated, which is where parameter sync saves.
_MEASURING_RANKS = 4
# So many tokens that fixed costs, such as the random state that a recompute keeps, do not skew an estimate.
_MEASURING_MICROBATCH = 64
_NO_FEATURE = (
    "any feature: none is on, so stock is compared with stock. Give the options that your program passes to enable() "
    'as flags after the file: enable(compress_activation="0", fused_norm_linear=True) is '
    "--compress-activation 0 --fused-norm-linear"
)


@dataclass(frozen=True)
class Plan:
    small_jobs: list[Spec]
    # Savings are measured on this one. It has no pipeline, so that a rank sees every kind of layer.
    measured: Spec
    single_rank: Spec
    # What the job has and no small job does.
    left_out: list[str]


def read_job(arguments: Sequence[str], world_size: int | None, environment: Mapping[str, str]) -> tuple[Spec, Flags]:
    """Raises JobError if the job cannot be read, and ImpossibleJob if it could not run."""
    return job_of(read_launch(arguments, environment), arguments, world_size)


def job_of(launch: Launch, arguments: Sequence[str], world_size: int | None) -> tuple[Spec, Flags]:
    flags = sort_flags(launch.words, launch.notes)
    if launch.program and is_other_work(launch.program):
        flags.leave_out(launch.program, "the check trains Megatron's GPT on its next-token loss", changes=True)
    folders = [Path(), *(Path(word[1:]).parent for word in arguments if word.startswith("@"))]
    flags.unresolved[:0] = [*launch.unresolved, *unchecked_options(launch.program, folders, flags.given)]
    job = describe(flags, world_size or launch.world_size())
    if problems := problems_of(job, flags):
        raise ImpossibleJob("\n".join([*flags.refusals, *problems, *flags.unresolved]), flags.partial)
    if refused := refused_by_0_12(job):
        flags.notes.append(f"the job needs a later Megatron than 0.12.1, which refuses {', and '.join(refused)}")
    if job.optimizer == "sgd" and job.checkpoint_format == "torch_dist":
        flags.notes.append("Megatron cannot load SGD's state from --ckpt-format torch_dist, so the check uses torch")
        job = replace(job, checkpoint_format="torch")
    return without_spelled_sizes(job), flags


def make_plan(job: Spec, most_ranks: int) -> Plan:
    left_out = [] if features_of(job) else [_NO_FEATURE]
    if job.dtype == "float32" and (job.options.given(Effect.ROUNDS) or job.cp > 1):
        # The judge of other arithmetic is stock in fp32, so there must be something less exact to judge.
        job = replace(job, dtype="bfloat16")
        left_out.append("fp32 weights (no --bf16 is given, but features that round differently are judged in bf16)")
    layouts, missing = choose_layouts(job, most_ranks)
    if missing:
        left_out.append(f"the axes that need more ranks than {most_ranks} ({', '.join(map(' x '.join, missing))})")
    stage = replace(job, world_size=job.world_size // job.pp, pp=1, cp=1)
    candidates, _ = choose_layouts(stage, min(most_ranks, _MEASURING_RANKS))
    measured = max(candidates, key=lambda layout: [axis in axes_of(layout) for axis in ("expert DP", "EP", "DP", "TP")])
    measured = replace(shrink(job, measured), microbatch_size=_MEASURING_MICROBATCH)
    (single_rank,), _ = choose_layouts(job, 1)
    return Plan([shrink(job, layout) for layout in layouts], measured, shrink(job, single_rank), left_out)


def blank_report(job: Spec, flags: Flags, plan: Plan, settings: Settings) -> JobReport:
    """The report before anything has run."""
    replay = ["mindspeed-verify", "job", "--world-size", str(job.world_size), "--device", settings.device.kind]
    replay += ["--chip", str(settings.device.chip)] if settings.device.emulated else []
    replay += ["--max-ranks", str(settings.max_ranks), "--seed", str(settings.seed), "--", *flags.replay_words]
    return JobReport(
        device=settings.device,
        seed=settings.seed,
        world_size=job.world_size,
        features=features_of(job),
        flags=FlagList(list(flags.modelled), flags.passed_over, list(flags.not_modelled.values())),
        layouts=[
            LayoutResult(name_of(small), small.world_size, features_of(small), differences(job, small))
            for small in plan.small_jobs
        ],
        partial=flags.partial + plan.left_out,
        refusals=flags.refusals,
        notes=list(dict.fromkeys(flags.notes)),
        replay=shlex.join(replay),
    )
