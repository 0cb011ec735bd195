"""Makes a model small enough for a laptop, keeping each relation between its sizes that code could get wrong."""

import math
from dataclasses import replace
from typing import Any

from conformance.job.layers import layer_list, shrink_layers
from conformance.job.report import Shrunk
from conformance.job.spec import STAGE_ENDS, Spec
from mindspeed_npu.megatron.features import written
from mindspeed_npu.megatron.flags import dashed

_HEAD_SIZE, _FFN, _EXPERT_FFN, _SHARED_FFN = 16, 96, 48, 32
_SEQUENCE, _VOCABULARY, _MICROBATCH_SIZE = 32, 64, 2
# As in real models, a value is narrower than a query, unless the job's is not.
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 16}
# Shorter than some of the packed documents.
_WINDOW = 6


def shrink(job: Spec, layout: Spec) -> Spec:
    """The small model of `job` for the parallel sizes of `layout`."""
    tp = layout.tp
    small = replace(
        layout,
        virtual_stages=min(job.virtual_stages, 2) if layout.pp > 1 else 1,
        sequence_parallel=job.sequence_parallel and tp > 1,
        ffn=_round_up(_FFN, tp),
        # Also halved, it gives each context-parallel rank two chunks that TP can slice.
        sequence=_round_up(_SEQUENCE, 4 * tp * layout.cp if layout.cp > 1 or job.options.variable_seq_lengths else tp),
        vocabulary=_round_up(_VOCABULARY, tp),
        microbatch_size=_MICROBATCH_SIZE,
        keeps_scores=not job.options.use_flash_attn and layout.cp == 1,
    )
    for part in (_context, _attention, _latent, _experts, shrink_layers, _windows, _options):
        small = part(job, small)
    return small


def differences(job: Spec, small: Spec) -> list[Shrunk]:
    before, after = _outline(job), _outline(small)
    return [Shrunk(what, full, after.get(what, "off")) for what, full in before.items() if full != after.get(what)]


def _context(job: Spec, small: Spec) -> Spec:
    if not job.options.ulysses_degree_in_cp or small.cp == job.cp:
        return small
    degree = 1 if small.cp == 1 or job.ulysses_degree == 1 else 2
    return replace(small, options=replace(small.options, ulysses_degree_in_cp=degree))


def _attention(job: Spec, small: Spec) -> Spec:
    spread = small.tp * small.ulysses_degree
    if job.query_groups == job.heads:
        groups = heads = _round_up(4, spread)
    else:
        # Fewer groups than TP ranks is a path of its own in Megatron, and so is a single group.
        is_shared = job.query_groups < job.tp or job.query_groups == 1
        groups = math.gcd(job.query_groups, small.tp) if is_shared else _round_up(2, spread)
        groups = 1 if is_shared and groups == small.tp else groups
        if not is_shared and job.query_groups < job.tp * job.ulysses_degree and small.ulysses_degree > 1:
            # Ulysses then has to repeat them.
            groups = small.tp
        heads = _round_up(max(4, 2 * groups), math.lcm(groups, spread))
    head_size = _HEAD_SIZE if heads < 8 else _HEAD_SIZE // 2
    # Attention may be wider or narrower than the model.
    hidden = heads * head_size if job.heads * job.head_size == job.hidden else heads * head_size * 3 // 4
    return replace(small, heads=heads, query_groups=groups, head_size=head_size, hidden=hidden)


def _latent(job: Spec, small: Spec) -> Spec:
    if not job.is_latent:
        return small
    sizes = {
        name: size if name in ("qk_head_dim", "v_head_dim") else _round_up(size, math.lcm(2, small.tp))
        for name, size in _LATENT.items()
    }
    if job.latent["v_head_dim"] >= job.latent["qk_head_dim"] + job.latent["qk_pos_emb_head_dim"]:
        sizes["v_head_dim"] = sizes["qk_head_dim"] + sizes["qk_pos_emb_head_dim"]
    return replace(small, latent={**job.latent, **{name: size for name, size in sizes.items() if job.latent[name]}})


def _windows(job: Spec, small: Spec) -> Spec:
    """A window that is shorter than the sequence stays so."""

    def shrunk(keys: int) -> int:
        return keys if 0 < job.sequence <= keys else min(keys, _WINDOW)

    names = ("sliding_window", "interleave_sliding_window")
    options: dict[str, Any] = {name: shrunk(keys) for name in names if (keys := getattr(job.options, name))}
    config = dict(small.config)
    if window := config.get("window_size"):
        config["window_size"] = tuple(map(shrunk, window))
    if every := config.get("window_attn_skip_freq"):
        config["window_attn_skip_freq"] = min(every, 2)
    return replace(small, options=replace(small.options, **options), config=config)


def _experts(job: Spec, small: Spec) -> Spec:
    if not job.experts:
        return small
    config, top_k = dict(small.config), min(job.top_k, 2)
    least = small.expert_ranks * min(job.experts // job.expert_ranks, 2)
    # With no more experts than a token chooses, nothing is routed.
    experts = _round_up(max(least, min(job.experts, 4)), small.expert_ranks)
    kept = config.get("moe_router_group_topk")
    if kept and kept == config["moe_router_num_groups"]:
        config.update(moe_router_num_groups=1, moe_router_group_topk=1)
    elif kept:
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


def _options(job: Spec, small: Spec) -> Spec:
    """Switches off what needs an axis that this layout lacks. Another layout has it."""
    options = replace(
        small.options,
        use_ascend_mc2=job.options.use_ascend_mc2 and small.sequence_parallel,
        moe_alltoall_overlap_comm=job.options.moe_alltoall_overlap_comm and small.expert_ranks > 1,
        shared_expert_gate_output_dimension=min(job.options.shared_expert_gate_output_dimension, small.hidden),
    )
    # A fused attention draws other dropout masks than stock's.
    config = small.config if small.keeps_scores else {**small.config, "attention_dropout": 0.0}
    if small.cp > 1:
        # So do ranks that share a sequence.
        config = {**config, "hidden_dropout": 0.0}
    if config.get("mtp_num_layers"):
        config = {**config, "mtp_num_layers": min(config["mtp_num_layers"], 2)}
    return replace(small, options=options, config=config)


def _outline(job: Spec) -> dict[str, str]:
    options = {written(name): "on" if isinstance(v, bool) else v for name, v in job.options.given().items()}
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
        "hidden dropout": job.config["hidden_dropout"],
        **{name.replace("_", " "): job.config.get(name) for name in (*STAGE_ENDS, "window_size", "mtp_num_layers")},
        **{dashed(name): job.is_latent and job.latent[name] for name in _LATENT},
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
