"""What would be refused at full size, where shrinking could hide it: by Megatron, and by the table of features."""

import math
from collections.abc import Iterator

from conformance.job.flags import Flags
from conformance.job.schedule import schedule_problems
from conformance.job.settings import megatron_settings
from conformance.job.spec import COUNTED_AS_LAYERS, STAGE_ENDS, Spec

Size = tuple[str, int]


def problems_of(job: Spec, flags: Flags) -> list[str]:
    """Each names its flags."""
    settings = megatron_settings(job)
    megatrons = (*_layout(job, flags), *_model(job, flags), *_experts(job), *_combinations(job, flags))
    ours = (*job.options.problems_with_model(settings), *job.options.problems_with_run(settings))
    return list(dict.fromkeys(filter(None, (*megatrons, *schedule_problems(flags), *ours))))


def refused_by_0_12(job: Spec) -> list[str]:
    """Later releases take these, but MindSpeed-LLM's scripts are written for this one."""
    rules = {
        "experts without --disable-bias-linear": job.experts and job.bias,
        "--moe-grouped-gemm without --bf16": job.options.moe_grouped_gemm and job.dtype != "bfloat16",
        "--fp16 with expert parallelism": job.dtype == "float16" and job.ep > 1,
        "fewer query groups than tensor-parallel ranks": job.query_groups < job.tp,
        "a first and a last stage of their own sizes with none between": job.pp == 2
        and job.config.keys() >= {*STAGE_ENDS},
    }
    return list(filter(rules.get, rules))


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
    if job.pp == 2 and job.virtual_stages > 1 and stages in flags.modelled:
        yield _needs(stages, "--no-overlap-p2p-communication" in flags.given, f"overlapped sends at {pp[0]} 2", False)
    if not job.options.stages() and "--pipeline-model-parallel-layout" not in flags.not_modelled:
        yield from _stages(job, pp, chunks)
    if not misfit and "batch_size" in flags.values and not flags.world_size_assumed:
        factors = [("--micro-batch-size", job.microbatch_size), ("the data-parallel size", job.dp // job.cp)]
        if "--decrease-batch-size-if-needed" not in flags.passed_over:
            yield _multiple(("--global-batch-size", flags.values["batch_size"]), *factors)


def _stages(job: Spec, pp: Size, chunks: Size) -> Iterator[str | None]:
    ends = [job.config[name] for name in STAGE_ENDS if name in job.config]
    extra = sum(name in job.config for name in COUNTED_AS_LAYERS)
    if not ends:
        yield _multiple(
            ("--num-layers" + " with the embedding or the loss" * bool(extra), job.layers + extra), pp, chunks
        )
        return
    flags, left, stages = "--decoder-first/last-pipeline-num-layers", job.layers - sum(ends), job.pp - len(ends)
    if extra:
        yield f"{flags} cannot be combined with --account-for-embedding/loss-in-pipeline-split"
    if stages < 0 or (left <= 0 or left % stages if stages else left):
        yield f"{flags} leave {left} of --num-layers {job.layers} for {stages} other stages"
    elif chunks[0] == "--num-layers-per-virtual-pipeline-stage":
        yield f"{flags} cannot be combined with {chunks[0]}: use --num-virtual-stages-per-pipeline-rank"
    else:
        yield from (_multiple(("a stage's layer count", size), chunks) for size in (*ends, left // max(stages, 1)))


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
    if 0 < job.positions < job.sequence:
        yield f"--seq-length {job.sequence} is above --max-position-embeddings {job.positions}"
    is_learned = job.gpt["position_embedding_type"] == "learned_absolute"
    yield _needs("--mtp-num-layers", job.config.get("mtp_num_layers"), "--position-embedding-type rope", not is_learned)


def _experts(job: Spec) -> Iterator[str | None]:
    yield _needs(f"--expert-model-parallel-size {job.ep}", job.ep > 1, "--num-experts", job.experts)
    if not job.experts:
        return
    config, experts = job.config, ("--num-experts", job.experts)
    yield _multiple(experts, _ep(job))
    if not job.options.moe_grouped_gemm:
        yield _multiple(("--moe-ffn-hidden-size", job.expert_ffn), _expert_tp(job))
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
    overlaps = job.shared_ffn and config.get("moe_shared_expert_overlap")
    yield _needs(
        "--moe-shared-expert-overlap", overlaps, "--moe-token-dispatcher-type alltoall", job.dispatcher == "alltoall"
    )
    capacity = config.get("moe_expert_capacity_factor")
    yield _needs("--moe-pad-expert-input-to-capacity", pads, "--moe-expert-capacity-factor", capacity)
    yield _needs(
        "--moe-apply-probs-on-input", config.get("moe_apply_probs_on_input"), "--moe-router-topk 1", job.top_k == 1
    )


def _combinations(job: Spec, flags: Flags) -> Iterator[str | None]:
    gathers = job.ddp.get("overlap_param_gather")
    yield _needs("--overlap-param-gather", gathers, "--use-distributed-optimizer", job.distributed)
    yield _needs("--overlap-param-gather", gathers, "--overlap-grad-reduce", job.ddp.get("overlap_grad_reduce"))
    yield _needs("--use-distributed-optimizer", job.distributed, "--optimizer adam", job.optimizer == "adam")

    granularity, layers = job.config.get("recompute_granularity"), job.config.get("recompute_num_layers")
    is_full, method = granularity == "full", job.config.get("recompute_method")
    yield _needs("--recompute-granularity full", is_full, "--recompute-method", method)
    yield _needs("--recompute-granularity full", is_full, "--recompute-num-layers", layers is not None)
    yield _needs(
        "--recompute-method uniform", is_full and method == "uniform", "--recompute-num-layers above 0", layers != 0
    )
    for flag in ("--recompute-num-layers", "--recompute-method"):
        if granularity == "selective" and flag in flags.given:
            yield f"{flag} cannot be combined with --recompute-granularity selective, or --recompute-activations"
    if is_full and job.config.get("moe_layer_recompute"):
        yield "--moe-layer-recompute cannot be combined with --recompute-granularity full"

    for flag, (needed, is_met) in {
        "--distribute-saved-activations": (
            "--recompute-granularity full, and tensor parallelism without --sequence-parallel",
            is_full and job.tp > 1 and not job.sequence_parallel,
        ),
        "--overlap-param-gather-with-optimizer-step": (
            "--overlap-param-gather, virtual stages and --ckpt-format torch",
            gathers and job.virtual_stages > 1 and job.checkpoint_format == "torch",
        ),
        "--overlap-p2p-communication-warmup-flush": ("virtual stages", job.virtual_stages > 1),
        "--no-position-embedding": ("--position-embedding-type rope", job.gpt["position_embedding_type"] == "rope"),
    }.items():
        yield _needs(flag, flag in flags.given, needed, is_met)
