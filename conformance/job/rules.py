"""What Megatron or `mindspeed_npu` would refuse at full size. Shrinking could hide it, so it is checked first."""

import math
from collections.abc import Iterator

from conformance.job.errors import JobError
from conformance.job.flags import Flags
from conformance.job.spec import Spec
from conformance.job.unmodelled import UNEVEN_PIPELINE

Size = tuple[str, int]


def refuse_impossible(job: Spec, flags: Flags) -> None:
    """Raises one error with all the problems, each naming its flags."""
    problems = list(filter(None, (*_layout(job, flags), *_model(job, flags), *_experts(job), *_combinations(job))))
    if problems:
        raise JobError("\n".join(dict.fromkeys(problems)))


def _multiple(whole: Size, *factors: Size) -> str | None:
    if whole[1] % math.prod(size for _, size in factors) == 0:
        return None
    return f"{whole[0]} {whole[1]} is not a multiple of {' x '.join(f'{f} {size}' for f, size in factors if size > 1)}"


def _needs(flag: str, is_on: object, needed: str, is_met: object) -> str | None:
    return f"{flag} needs {needed}" if is_on and not is_met else None


def _tp(job: Spec) -> Size:
    return "--tensor-model-parallel-size", job.tp


def _expert_tp(job: Spec) -> Size:
    return _tp(job) if job.expert_tp == job.tp else ("--expert-tensor-parallel-size", job.expert_tp)


def _ep(job: Spec) -> Size:
    return "--expert-model-parallel-size", job.ep


def _layout(job: Spec, flags: Flags) -> Iterator[str | None]:
    world, pp = ("--world-size", job.world_size), ("--pipeline-model-parallel-size", job.pp)
    yield (misfit := _multiple(world, _tp(job), pp, ("--context-parallel-size", job.cp)))
    if job.experts:
        yield _multiple(world, _expert_tp(job), _ep(job), pp)
    per_stage, stages = "--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank"
    if per_stage in flags.modelled and stages in flags.modelled:
        yield f"{per_stage} cannot be combined with {stages}"
    chunks = (per_stage, flags.values["layers_per_virtual_stage"]) if per_stage in flags.modelled else None
    chunks = chunks or (stages, job.virtual_stages)
    yield _needs(chunks[0], job.virtual_stages > 1, f"{pp[0]} above 1", job.pp > 1)
    if UNEVEN_PIPELINE.keys().isdisjoint(flags.not_modelled):
        yield _multiple(("--num-layers", job.layers), pp, chunks)
    if not misfit and "batch_size" in flags.values and not flags.world_size_assumed:
        factors = [("--micro-batch-size", job.microbatch_size), ("the data-parallel size", job.dp // job.cp)]
        if "--decrease-batch-size-if-needed" not in flags.passed_over:
            yield _multiple(("--global-batch-size", flags.values["batch_size"]), *factors)


def _model(job: Spec, flags: Flags) -> Iterator[str | None]:
    heads, groups = ("--num-attention-heads", job.heads), ("--num-query-groups", job.query_groups)
    if "--unaligned-linear" in flags.not_modelled:
        return
    yield _multiple(heads, _tp(job))
    yield _multiple(heads, groups)
    if job.tp % job.query_groups and job.query_groups != job.heads:
        yield _multiple(groups, _tp(job))
    if "head_size" not in flags.values:
        yield _multiple(("--hidden-size", job.hidden), heads)
    if not all(job.moe_layers):
        yield _multiple(("--ffn-hidden-size", job.ffn), _tp(job))
    if job.sequence_parallel:
        yield _multiple(("--seq-length", job.sequence), _tp(job))


def _experts(job: Spec) -> Iterator[str | None]:
    yield _needs(f"--expert-model-parallel-size {job.ep}", job.ep > 1, "--num-experts", job.experts)
    if not job.experts:
        return
    options, config, experts = job.options, job.config, ("--num-experts", job.experts)
    yield (misfit := _multiple(experts, _ep(job)))
    if not options.moe_tp_extend_ep:
        yield _multiple(("--moe-ffn-hidden-size", job.expert_ffn), _expert_tp(job))
    elif not misfit and (wider := _multiple(experts, _ep(job), _expert_tp(job))):
        yield f"{wider}, as --moe-tp-extend-ep needs"
    if job.top_k > job.experts:
        yield f"--moe-router-topk {job.top_k} is above --num-experts {job.experts}"
    if job.top_k == 1 and config.get("moe_router_score_function") != "sigmoid":
        yield _needs("--moe-router-topk 1", True, "--moe-router-pre-softmax", config.get("moe_router_pre_softmax"))
    if chosen := config.get("moe_router_group_topk"):
        groups = config.get("moe_router_num_groups", 0)
        yield _needs(f"--moe-router-group-topk {chosen}", True, "as many --moe-router-num-groups", groups >= chosen)
        yield _multiple(experts, ("--moe-router-num-groups", groups or 1))

    no_bias, pads = "--disable-bias-linear", config.get("moe_pad_expert_input_to_capacity")
    yield _needs(
        "--num-experts with --tensor-model-parallel-size", job.tp > 1, "--sequence-parallel", job.sequence_parallel
    )
    yield _needs(f"--num-experts with {_expert_tp(job)[0]}", job.expert_tp > 1, no_bias, not job.bias)
    yield _needs("--moe-grouped-gemm", options.moe_grouped_gemm, no_bias, not job.bias)
    for flag, is_on, dispatcher in (
        ("--moe-alltoall-overlap-comm", options.moe_alltoall_overlap_comm, "alltoall"),
        ("--moe-allgather-overlap-comm", options.moe_allgather_overlap_comm, "allgather"),
        ("--moe-bmm-mc2", options.moe_bmm_mc2, "alltoall"),
        ("--moe-shared-expert-overlap", job.shared_ffn and config.get("moe_shared_expert_overlap"), "alltoall"),
    ):
        yield _needs(flag, is_on, f"--moe-token-dispatcher-type {dispatcher}", job.dispatcher == dispatcher)
    overlaps = options.moe_alltoall_overlap_comm
    yield _needs("--moe-alltoall-overlap-comm", overlaps, "--expert-model-parallel-size above 1", job.expert_ranks > 1)
    yield _needs("--moe-bmm-mc2", options.moe_bmm_mc2, "--moe-pad-expert-input-to-capacity", pads)
    capacity = config.get("moe_expert_capacity_factor")
    yield _needs("--moe-pad-expert-input-to-capacity", pads, "--moe-expert-capacity-factor", capacity)
    has_bias, scores = config.get("moe_router_enable_expert_bias"), config.get("moe_router_score_function")
    yield _needs(
        "--moe-router-enable-expert-bias", has_bias, "--moe-router-score-function sigmoid", scores == "sigmoid"
    )
    yield _needs(
        "--moe-apply-probs-on-input", config.get("moe_apply_probs_on_input"), "--moe-router-topk 1", job.top_k == 1
    )


def _combinations(job: Spec) -> Iterator[str | None]:
    options, gathers = job.options, job.ddp.get("overlap_param_gather")
    yield _needs("--overlap-param-gather", gathers, "--use-distributed-optimizer", job.distributed)
    yield _needs("--overlap-param-gather", gathers, "--overlap-grad-reduce", job.ddp.get("overlap_grad_reduce"))
    for flag, is_on in (
        ("--use-distributed-optimizer", job.distributed),
        ("--fused-adamw", options.fused_adamw),
        ("--compress-optimizer", options.compress_optimizer),
    ):
        yield _needs(flag, is_on, "--optimizer adam", job.optimizer == "adam")
    reuse = "--fused-adamw" if options.fused_adamw else "--reuse-fp32-param"
    yield _needs(reuse, options.reuse_fp32_param, "--bf16", job.dtype == "bfloat16")
    parallel = "--sequence-parallel and --tensor-model-parallel-size above 1"
    yield _needs("--use-ascend-mc2", options.use_ascend_mc2, parallel, job.sequence_parallel)

    granularity, layers = job.config.get("recompute_granularity"), job.config.get("recompute_num_layers")
    is_full, method = granularity == "full", job.config.get("recompute_method")
    yield _needs("--recompute-granularity full", is_full, "--recompute-method", method)
    yield _needs("--recompute-granularity full", is_full, "--recompute-num-layers", layers is not None)
    yield _needs(
        "--recompute-method uniform", is_full and method == "uniform", "--recompute-num-layers above 0", layers != 0
    )
    if granularity == "selective" and layers is not None:
        yield "--recompute-num-layers cannot be combined with --recompute-granularity selective"
