"""Which options make up each feature, and how its saving on a small model carries over to the full one.

An estimate is the measured saving, scaled by the ratio of one quantity in the two jobs. All are per rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from conformance.job.settings import megatron_settings
from conformance.job.spec import Spec
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.experts import keeps_stock_permutation

ACTIVATIONS = "activations of one micro-batch"
STATE = "weights, gradients and optimizer state"
GATHERS = "parameter all-gathers of one step"


@dataclass(frozen=True)
class Saver:
    feature: str
    quantity: str
    # Any of these turns it on. An option whose name starts with one, or with a companion, goes with it.
    switches: tuple[str, ...]
    scale: Callable[[Spec], float]
    companions: tuple[str, ...] = ()

    def is_on(self, job: Spec) -> bool:
        has_nothing_to_do = {
            "experts": not job.experts,
            "param-sync": not job.distributed,
            "activation recompute": job.options.recompute_activation_function_num_layers == 0,
            "norm recompute": job.options.recompute_norm_num_layers == 0,
        }
        return not (job.options.given().keys().isdisjoint(self.switches) or has_nothing_to_do.get(self.feature))

    def alone(self, options: Options) -> Options:
        names = (*self.switches, *self.companions)
        own = {name: value for name, value in options.given().items() if name.startswith(names)}
        return Options(**{**options.baseline().given(), **own})


def _attention_parameters(job: Spec) -> int:
    if not job.is_latent:
        return 2 * job.hidden * job.head_size * (job.heads + job.query_groups)
    names = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
    q_rank, kv_rank, plain, rotated, value = (int(job.latent[name] or 0) for name in names)
    down = job.hidden * (q_rank + kv_rank + rotated)
    return down + job.heads * (
        (q_rank or job.hidden) * (plain + rotated) + kv_rank * (plain + value) + value * job.hidden
    )


def _parameters(job: Spec) -> tuple[float, float]:
    """The dense and the expert parameters of a rank."""
    mlp = job.hidden * (3 if job.activation.endswith("glu") else 2)
    moe_layers = sum(job.moe_layers)
    dense = job.layers * _attention_parameters(job)
    dense += mlp * ((job.layers - moe_layers) * job.ffn + moe_layers * job.shared_ffn)
    dense += job.vocabulary * job.hidden * (1 if job.tied_embeddings and job.pp == 1 else 2)
    experts = mlp * moe_layers * job.experts * job.expert_ffn
    return dense / (job.tp * job.pp), experts / (job.expert_tp * job.ep * job.pp)


def _optimized_parameters(job: Spec) -> float:
    dense, experts = _parameters(job)
    return dense / job.dp + experts / job.expert_dp if job.distributed else dense + experts


def _gathered_parameters(job: Spec) -> float:
    dense, experts = _parameters(job)
    return dense * (job.dp > 1) + experts * (job.expert_dp > 1)


def _recomputed_share(job: Spec) -> float:
    """Of the layers, those that Megatron's full recompute leaves with nothing but their input."""
    if job.config.get("recompute_granularity") != "full":
        return 0.0
    is_block = job.config["recompute_method"] == "block"
    return float(min(job.config["recompute_num_layers"] / job.chunk_layers, 1.0)) if is_block else 1.0


def _over_layers(job: Spec, width: Callable[[int], float], share: float | None = None) -> float:
    """Values saved for a micro-batch, given those that the layer of each index saves for a token."""
    tokens = job.sequence * job.microbatch_size / (job.tp * job.cp)
    share = 1 - _recomputed_share(job) if share is None else share
    return share * tokens * sum(map(width, range(job.layers))) / job.pp


def _hidden(job: Spec) -> int:
    """Only sequence parallelism divides these among the TP ranks."""
    return job.hidden * (1 if job.sequence_parallel else job.tp)


def _ffn(job: Spec, layer: int) -> int:
    return job.top_k * job.expert_ffn + job.shared_ffn if job.moe_layers[layer] else job.ffn


def _compressible(job: Spec) -> float:
    keeps_scores = job.keeps_scores and job.config.get("recompute_granularity") != "selective"
    attention = job.heads * (4 * job.head_size + 2 * job.sequence * keeps_scores)
    selected, per_ffn = job.compressed_layers, 4 if job.activation.endswith("glu") else 2

    def width(layer: int) -> float:
        routed = job.top_k * job.hidden * job.moe_layers[layer]
        return selected[layer] * (8 * _hidden(job) + attention + per_ffn * _ffn(job, layer) + routed)

    inputs = _over_layers(job, lambda layer: selected[layer] * _hidden(job), _recomputed_share(job))
    return _over_layers(job, width) + inputs


def _scores(job: Spec) -> float:
    """What stock keeps beyond the fused kernel: the softmax, and vectors of a head, which matter in a small model."""
    if job.config.get("recompute_granularity") == "selective":
        return 0.0
    copies = 1 + 2 * job.config["attention_softmax_in_fp32"] + 1.5 * (job.config["attention_dropout"] > 0)
    # Stock repeats grouped keys and values. Ungrouped values are a view, which also holds the unrotated rest.
    holds_projection = job.heads == job.query_groups and job.gpt["position_embedding_type"] == "rope"
    vectors = job.heads + 2 * (job.heads if holds_projection else job.heads - job.query_groups)
    return _over_layers(job, lambda _: job.heads * copies * job.sequence + vectors * job.head_size)


def _counted_share(job: Spec, count: int | None) -> float:
    chunks = job.virtual_stages if job.options.enable_recompute_layers_per_pp_rank else 1
    return min(1 - _recomputed_share(job), 1.0 if count is None else count / (job.chunk_layers * chunks))


def _activation_outputs(job: Spec) -> float:
    share = _counted_share(job, job.options.recompute_activation_function_num_layers)
    return _over_layers(job, lambda layer: _ffn(job, layer), share)


def _norm_outputs(job: Spec) -> float:
    return _over_layers(job, lambda _: _hidden(job), _counted_share(job, job.options.recompute_norm_num_layers))


def _fused_norms(job: Spec) -> float:
    """An MoE layer's second norm is not fused with a linear."""
    return _over_layers(job, lambda n: _hidden(job) * (2 - (job.moe_layers[n] and not job.options.use_fused_rmsnorm)))


def _expert_activations(job: Spec) -> float:
    return _over_layers(job, lambda layer: job.moe_layers[layer] * job.top_k * job.expert_ffn)


_PER_RANK = ("enable_recompute_layers_per_pp_rank",)
SAVERS = (
    Saver("compression", ACTIVATIONS, ("compress_activation",), _compressible),
    Saver("compression", STATE, ("compress_optimizer",), _optimized_parameters),
    Saver("master-weights", STATE, ("reuse_fp32_param", "fused_adamw"), _optimized_parameters),
    Saver("experts", ACTIVATIONS, ("moe_grouped_gemm",), _expert_activations, ("moe_", "gemm_")),
    Saver("norm-linear", ACTIVATIONS, ("fused_norm_linear", "use_fused_rmsnorm", "use_ascend_mc2"), _fused_norms),
    Saver("activation recompute", ACTIVATIONS, ("recompute_activation_function",), _activation_outputs, _PER_RANK),
    Saver("norm recompute", ACTIVATIONS, ("recompute_norm",), _norm_outputs, _PER_RANK),
    Saver("flash attention", ACTIVATIONS, ("use_flash_attn",), _scores),
    Saver("optimizer swap", STATE, ("swap_optimizer",), _optimized_parameters),
    Saver("param-sync", GATHERS, ("split_param_sync",), _gathered_parameters),
)


def features_of(job: Spec) -> list[str]:
    """All in which the job is computed otherwise than by stock."""
    options = job.options
    others = {
        "fused SwiGLU": options.use_fused_swiglu and job.activation == "swiglu",
        "fused rotary": options.use_fused_rotary_pos_emb and job.gpt["position_embedding_type"] == "rope",
        "fused permutation": options.moe_permute_fusion
        and job.experts
        and not keeps_stock_permutation(megatron_settings(job), job.ep * job.expert_tp == 1),
        "FP8": options.fp8_format,
        "context parallelism": job.cp > 1,
        "checkpoints without gloo": options.disable_gloo_group and job.distributed,
    }
    return list(dict.fromkeys([*(saver.feature for saver in SAVERS if saver.is_on(job)), *filter(others.get, others)]))


def estimate(saver: Saver, saved: float, small: Spec, job: Spec) -> int | None:
    """None where the flags do not give the sizes, nothing is saved, or too few ranks fit to show the saving."""
    if saved < 0 or job.sizes_assumed or (saver.quantity == ACTIVATIONS and not job.sequence):
        return None
    if saver.quantity == GATHERS and job.ep > 1 and small.ep == 1:
        return None
    # Each saving is measured alone, so beside stock's attention.
    measured = saver.scale(replace(small, keeps_scores=True))
    return round(saved * saver.scale(job) / measured) if measured else 0
