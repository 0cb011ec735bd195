"""Makes a model small enough for a laptop, keeping each relation between its sizes that code could get wrong."""

import math
from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import Any

from conformance.job.report import Shrunk
from conformance.job.spec import Spec

_HEAD_SIZE, _FFN, _EXPERT_FFN, _SHARED_FFN = 16, 96, 48, 32
_SEQUENCE, _VOCABULARY, _MICROBATCH_SIZE = 32, 64, 2
_COUNTED_RECOMPUTE = ("recompute_activation_function_num_layers", "recompute_norm_num_layers")


def shrink(job: Spec, layout: Spec) -> Spec:
    """The small model of `job` for the parallel sizes of `layout`."""
    tp = layout.tp
    small = replace(
        layout,
        virtual_stages=min(job.virtual_stages, 2) if layout.pp > 1 else 1,
        sequence_parallel=job.sequence_parallel and tp > 1,
        ffn=_round_up(_FFN, tp),
        sequence=_round_up(_SEQUENCE, tp),
        vocabulary=_round_up(_VOCABULARY, tp),
        microbatch_size=_MICROBATCH_SIZE,
        keeps_scores="use_flash_attn" not in job.options.given(),
    )
    for part in (_attention, _experts, _layers, _options):
        small = part(job, small)
    return small


def differences(job: Spec, small: Spec) -> list[Shrunk]:
    before, after = _outline(job), _outline(small)
    return [Shrunk(what, full, after.get(what, "off")) for what, full in before.items() if full != after.get(what)]


def layer_list(selected: tuple[bool, ...]) -> str:
    """As `--compress-activation` takes it, such as 1-3,5."""
    runs = [[n for n, _ in run] for is_on, run in groupby(enumerate(selected, 1), lambda pair: pair[1]) if is_on]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _attention(job: Spec, small: Spec) -> Spec:
    if job.query_groups == job.heads:
        groups = heads = _round_up(4, small.tp)
    else:
        # Fewer groups than TP ranks is a path of its own in Megatron, and so is a single group.
        is_shared = job.query_groups < job.tp or job.query_groups == 1
        groups = math.gcd(job.query_groups, small.tp) if is_shared else _round_up(2, small.tp)
        groups = 1 if is_shared and groups == small.tp else groups
        heads = _round_up(max(4, 2 * groups), math.lcm(groups, small.tp))
    head_size = _HEAD_SIZE if heads < 8 else _HEAD_SIZE // 2
    # Attention may be wider or narrower than the model.
    hidden = heads * head_size if job.heads * job.head_size == job.hidden else heads * head_size * 3 // 4
    return replace(small, heads=heads, query_groups=groups, head_size=head_size, hidden=hidden)


def _experts(job: Spec, small: Spec) -> Spec:
    if not job.experts:
        return small
    config, top_k = dict(small.config), min(job.top_k, 2)
    least = small.expert_ranks * min(job.experts // job.expert_ranks, 2)
    # With no more experts than a token chooses, nothing is routed.
    experts = _round_up(max(least, min(job.experts, 4)), small.expert_ranks)
    if config.get("moe_router_group_topk") and config["moe_router_num_groups"] > 1:
        config.update(moe_router_num_groups=2, moe_router_group_topk=1)
        experts = _round_up(max(experts, 6), math.lcm(2, small.expert_ranks))
    return replace(
        small,
        experts=experts,
        top_k=top_k,
        expert_ffn=_round_up(_EXPERT_FFN, small.expert_tp),
        shared_ffn=_round_up(_SHARED_FFN, small.tp) if job.shared_ffn else 0,
        config=config,
    )


def _layers(job: Spec, small: Spec) -> Spec:
    """Keeps a layer of each kind, dense or MoE and compressed or not, and one for each stretch of recompute."""
    together = job.options.enable_recompute_layers_per_pp_rank
    span = job.chunk_layers * (job.virtual_stages if together else 1)
    whole = min(job.config.get("recompute_num_layers") or 0, span)
    counts = {name: count for name in _COUNTED_RECOMPUTE if (count := getattr(job.options, name)) is not None}
    ends = sorted({0, whole, span, *(min(whole + count, span) for count in counts.values())})
    kinds = Counter(zip(job.moe_layers, job.compressed_layers, strict=True))

    chunks, counted_chunks = small.pp * small.virtual_stages, small.virtual_stages if together else 1
    chunk_layers = max(math.ceil((len(ends) - 1) / counted_chunks), math.ceil(max(len(kinds), 2) / chunks))
    layers = chunks * chunk_layers

    def mapped(end: int) -> int:
        return chunk_layers * counted_chunks if end >= span else ends.index(end)

    shares = dict.fromkeys(kinds, 1)
    for _ in range(layers - len(kinds)):
        shares[max(kinds, key=lambda kind: kinds[kind] / shares[kind])] += 1
    moe_layers, compressed = zip(*(kind for kind, share in shares.items() for _ in range(share)), strict=True)

    options: dict[str, Any] = {name: mapped(whole + count) - mapped(whole) for name, count in counts.items()}
    options["compress_activation"] = "0" if all(compressed) else layer_list(compressed)
    config = {**small.config, "recompute_num_layers": mapped(whole)} if whole else small.config
    if whole and job.config.get("recompute_method") == "uniform":
        config = {**config, "recompute_num_layers": min(mapped(whole), chunk_layers)}
    return replace(
        small, layers=layers, moe_layers=moe_layers, config=config, options=replace(small.options, **options)
    )


def _options(job: Spec, small: Spec) -> Spec:
    """Switches off what needs an axis that this layout lacks. Another layout has it."""
    options = replace(
        small.options,
        use_ascend_mc2=job.options.use_ascend_mc2 and small.sequence_parallel,
        moe_alltoall_overlap_comm=job.options.moe_alltoall_overlap_comm and small.expert_ranks > 1,
    )
    # A fused attention draws other dropout masks than stock's.
    config = small.config if small.keeps_scores else {**small.config, "attention_dropout": 0.0}
    return replace(small, options=options, config=config)


def _outline(job: Spec) -> dict[str, str]:
    options = {f"--{name.replace('_', '-')}": "on" if v is True else v for name, v in job.options.given().items()}
    facts = {
        "ranks": job.world_size,
        "TP": job.tp,
        "PP": job.pp,
        "DP": job.dp // job.cp,
        "CP": job.cp,
        "virtual stages": job.virtual_stages,
        "layers": job.layers,
        "hidden size": job.hidden,
        "heads": job.heads,
        "query groups": job.query_groups,
        "head size": job.head_size,
        "dense FFN size": not all(job.moe_layers) and job.ffn,
        "sequence length": job.sequence,
        "micro-batch size": job.microbatch_size,
        "vocabulary": job.vocabulary,
        "dtype": job.dtype,
        "attention dropout": job.config["attention_dropout"],
        "--recompute-num-layers": job.config.get("recompute_num_layers"),
        **options,
    }
    if job.experts:
        facts |= {
            "EP": job.ep,
            "expert TP": job.expert_tp,
            "expert DP": job.expert_dp,
            "experts": job.experts,
            "top-k": job.top_k,
            "expert FFN size": job.expert_ffn,
            "shared FFN size": job.shared_ffn,
            "MoE layers": layer_list(job.moe_layers),
            "router groups": job.config.get("moe_router_num_groups"),
        }
    return {what: str(value) for what, value in facts.items() if value}


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
