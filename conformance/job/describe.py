"""From sorted flags to the job that Megatron would make of them."""

import math
from dataclasses import fields, replace
from typing import Any

from conformance.job.catalog import MODELLED
from conformance.job.errors import ImpossibleJob
from conformance.job.flags import Flags
from conformance.job.settings import megatron_settings
from conformance.job.spec import COUNTED_AS_LAYERS, Spec
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.compression import parse_layer_ranges
from mindspeed_npu.megatron.flags.idle import idle_among
from mindspeed_npu.megatron.flags.models import implied_by_script

# Megatron's command line has other defaults than its config classes.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "config": {
        "hidden_dropout": 0.1,
        "attention_dropout": 0.1,
        "attention_softmax_in_fp32": False,
        "gradient_accumulation_fusion": True,
        "bias_dropout_fusion": True,
        "deallocate_pipeline_outputs": True,
        "moe_aux_loss_coeff": 0.0,
    },
    "latent": {
        "q_lora_rank": None,
        "kv_lora_rank": 32,
        "qk_head_dim": 128,
        "qk_pos_emb_head_dim": 64,
        "v_head_dim": 128,
        "rotary_scaling_factor": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.0,
    },
    "gpt": {"position_embedding_type": "learned_absolute"},
    "ddp": {},
    "update": {"clip_grad": 1.0},
    "options": {},
}
_SIZE_FLAGS = {"layers": "--num-layers", "hidden": "--hidden-size", "heads": "--num-attention-heads"}
# These options say a size in other words. Once that is in the `Spec`, they would only undo its shrinking.
_SIZES_AS_OPTIONS = (
    *("moe_intermediate_size", "n_shared_experts", "first_k_dense_replace", "n_group", "topk_group"),
    *("qk_rope_head_dim", "qk_nope_head_dim", "padded_vocab_size"),
)


def describe(flags: Flags, world_size: int | None) -> Spec:
    """What Megatron would need and is not given is assumed and noted."""
    groups = {name: dict(defaults) for name, defaults in _DEFAULTS.items()}
    given: dict[str, Any] = {}
    for target, value in flags.values.items():
        group, _, key = target.rpartition(".")
        (groups[group] if group else given)[key] = value
    try:
        options = Options.from_names({**implied_by_script(flags.given), **groups.pop("options")})
    except ValueError as error:
        raise ImpossibleJob("\n".join([*flags.refusals, str(error)]), flags.partial) from None
    if given.get("bf16") and given.get("fp16"):
        raise ImpossibleJob("--bf16 cannot be combined with --fp16")
    groups["ddp"].setdefault("grad_reduce_in_fp32", not given.get("fp16"))
    gated = given.get("activation") == "swiglu"
    # The GELU's fusion needs a bias, and computes the tanh form.
    fused = given.get("fuses_swiglu", True) if gated else given.get("fuses_gelu", True) and given.get("bias", True)
    groups["config"]["bias_activation_fusion"] = fused and given.get("activation") != "squared_relu"
    if not given.get("experts"):
        groups["config"] = {key: value for key, value in groups["config"].items() if not key.startswith("moe_")}
        if idle := [flag for flag in flags.modelled if flag.startswith("--moe-")]:
            flags.notes.append(f"without --num-experts, these have no effect: {' '.join(idle)}")
    elif given.get("top_k") == 1 and _has_other_router(flags):
        groups["config"]["moe_router_pre_softmax"] = True
    if "query_groups" in given and not given.get("group_query_attention"):
        flags.notes.append("--num-query-groups has no effect without --group-query-attention")
        del given["query_groups"]

    tp, pp = given.get("tp", 1), given.get("pp", 1)
    if missing := [flag for name, flag in _SIZE_FLAGS.items() if name not in given]:
        flags.notes.append(f"without {', '.join(missing)}, the check assumes sizes that fit")
        _assume_sizes(given, options)
    layers, hidden, heads = (given[name] for name in _SIZE_FLAGS)
    if isinstance(pattern := given.get("moe_frequency"), list) and given.get("experts") and len(pattern) != layers:
        raise ImpossibleJob(f"--moe-layer-freq lists {len(pattern)} layers, but --num-layers is {layers}")
    ffn = given.get("ffn", max(4 * hidden * 2 // 3 // 64, 1) * 64 if gated else 4 * hidden)
    places = layers + sum(name in groups["config"] for name in COUNTED_AS_LAYERS)
    derived = {
        "world_size": 0,
        "expert_tp": given.get("expert_tp", tp) if given.get("experts") else tp,
        "virtual_stages": given.get(
            "virtual_stages", max(places // pp // given.get("layers_per_virtual_stage", places), 1)
        ),
        "sequence_parallel": given.get("sequence_parallel", False) and tp > 1,
        "query_groups": given.get("query_groups", 1) if given.get("group_query_attention") else heads,
        "head_size": given.get("head_size", hidden // heads),
        "keeps_scores": not options.use_flash_attn and given.get("cp", 1) == 1,
        "ffn": ffn,
        "sizes_assumed": bool(missing),
        "expert_ffn": given.get("expert_ffn", ffn),
        "dtype": "bfloat16" if given.get("bf16") else "float16" if given.get("fp16") else "float32",
        "starts_from_weights": given.get("starts_from_weights", False) or options.enable_hf2mg_convert,
        "other_arguments": _other_arguments(flags),
    }
    direct = {field.name: given[field.name] for field in fields(Spec) if field.name in given}
    spec = Spec(**{**direct, **derived, **groups, "options": options})
    if world_size is None:
        world_size = pp * math.lcm(tp * spec.cp, spec.expert_tp * spec.ep)
        flags.world_size_assumed = True
        flags.notes.append(f"without --world-size, the check assumes the smallest that fits, {world_size}")
    return _as_configured(replace(spec, world_size=world_size))


def without_spelled_sizes(job: Spec) -> Spec:
    kept = {name: value for name, value in job.options.given().items() if name not in _SIZES_AS_OPTIONS}
    return replace(job, options=Options(**kept), other_arguments={})


def _as_configured(job: Spec) -> Spec:
    """Reads back what the options have made of Megatron's settings."""
    settings = megatron_settings(job)
    groups = {
        name: found for name in ("moe_router_num_groups", "moe_router_group_topk") if (found := getattr(settings, name))
    }
    return replace(
        job,
        vocabulary=settings.padded_vocab_size,
        activation="geglu" if job.options.geglu and job.activation == "gelu" else job.activation,
        is_latent=settings.multi_latent_attention,
        latent={name: getattr(settings, name) for name in job.latent},
        expert_ffn=settings.moe_ffn_hidden_size,
        shared_ffn=settings.moe_shared_expert_intermediate_size or 0,
        moe_frequency=settings.moe_layer_freq,
        dispatcher=settings.moe_token_dispatcher_type,
        config={**job.config, **groups},
    )


def _other_arguments(flags: Flags) -> dict[str, Any]:
    """What rules may read of the flags that the check does not follow: a word, a list of words, or True."""
    idle = idle_among(flags.given)
    others = {
        flag: values if flag == "--spec" else " ".join(values) or True
        for flag, values in flags.given.items()
        if flag not in (*MODELLED, *idle) and not any(name.startswith(f"{flag} ") for name in flags.not_modelled)
    }
    others |= {flag: True for flag in ("--finetune", "--no-load-optim") if flag in flags.given}
    return {flag.lstrip("-").replace("-", "_"): value for flag, value in others.items()}


def _has_other_router(flags: Flags) -> bool:
    """One that the check lacks is not bound by the rules of Megatron's."""
    return any(name.startswith(("--moe-router-score", "--moe-router-load")) for name in flags.not_modelled)


def _assume_sizes(given: dict[str, Any], options: Options) -> None:
    tp, pattern = given.get("tp", 1), given.get("moe_frequency")
    stage = given.get("virtual_stages", 2 if "layers_per_virtual_stage" in given else 1)
    unit = given.get("pp", 1) * stage * given.get("layers_per_virtual_stage", 1)
    named = [layers[-1] for layers in parse_layer_ranges(options.compress_activation) or ()]
    named += [options.recompute_activation_function_num_layers or 0, options.recompute_norm_num_layers or 0, 4]
    given.setdefault(
        "layers", len(pattern) if isinstance(pattern, list) else math.ceil(min(max(named), 4096) / unit) * unit
    )
    given.setdefault("heads", 2 * math.lcm(tp, given.get("query_groups", 1)))
    given.setdefault("hidden", 192 * given["heads"])
