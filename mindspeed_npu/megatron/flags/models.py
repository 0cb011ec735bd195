"""The flags of the architecture."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, switch, value
from mindspeed_npu.megatron.protocols.config import Args, Config, LatentConfig, has_latent_fields

_SPEC_PACKAGE = "mindspeed_llm.tasks.models.spec."
# Those of MindSpeed-LLM's specs that are Megatron's own layer, and whether their attention is latent.
_SPECS = {
    "bailing_spec": False,
    "deepseek_spec": True,
    "minicpm_spec": True,
    "phi35_moe_spec": False,
    "qwen2_moe_spec": False,
    "qwen3_spec": False,
}
# Neither Megatron nor MindSpeed has these flags, and each of MindSpeed-LLM's scripts has some.
_ONLY_IN_MINDSPEED_LLM = (
    "--first-k-dense-replace",
    "--handler-name",
    "--is-instruction-dataset",
    "--model-type-hf",
    "--mtp-mem-efficient-logits",
    "--norm-topk-prob",
    "--stage",
)
_NEEDED_BY_SCALING = {
    "yarn": ("rope_scaling_original_max_position_embeddings",),
    "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
# Megatron's own ways to scale, with the values at which its command line leaves them off.
_OTHER_SCALING = {"use_rope_scaling": (None, False), "rotary_scaling_factor": (None, 1), "rope_type": (None, "rope")}


@dataclass(frozen=True, kw_only=True)
class ModelFlags(FlagGroup):
    mindspeed_llm_spec: str | None = value(
        str, "build that spec of MindSpeed-LLM from Megatron's modules; its --spec implies this", Effect.MODEL,
        choices=tuple(_SPECS),
    )  # fmt: skip
    multi_head_latent_attention: bool = switch("old spelling of --multi-latent-attention", Effect.MODEL)
    qk_rope_head_dim: int | None = value(int, "old spelling of --qk-pos-emb-head-dim", Effect.MODEL, least=2)
    qk_nope_head_dim: int | None = value(int, "old spelling of --qk-head-dim", Effect.MODEL, least=1)
    rope_scaling_type: str | None = value(
        str, "stretch the rotary positions", Effect.MODEL, choices=tuple(_NEEDED_BY_SCALING)
    )
    rope_scaling_factor: float = value(float, "by how much", Effect.MODEL, 8.0)
    rope_scaling_original_max_position_embeddings: int | None = value(
        int, "yarn: the length before stretching", Effect.MODEL, least=1
    )
    beta_fast: int = value(int, "yarn: pairs that turn this often in that length stay", Effect.MODEL, 32, least=1)
    beta_slow: int = value(int, "yarn: pairs that turn this seldom are fully stretched", Effect.MODEL, 1, least=1)
    rope_scaling_beta_fast: int | None = value(int, "old spelling of --beta-fast", Effect.MODEL, least=1)
    rope_scaling_beta_slow: int | None = value(int, "old spelling of --beta-slow", Effect.MODEL, least=1)
    rope_scaling_mscale: float = value(float, "yarn: magnifies the rotated channels", Effect.MODEL, 1.0)
    rope_scaling_mscale_all_dim: float = value(float, "yarn: magnifies all of a latent head", Effect.MODEL, 0.0)
    original_max_position_embeddings: float | None = value(
        float, "llama3: the length before stretching", Effect.MODEL, least=1
    )
    low_freq_factor: float | None = value(float, "llama3: as --beta-slow", Effect.MODEL)
    high_freq_factor: float | None = value(float, "llama3: as --beta-fast", Effect.MODEL)
    use_glm_rope: bool = switch(
        "the same as --rotary-interleaved", Effect.MODEL, excludes={"rope_scaling_type": "GLM's positions are plain"}
    )
    mtp_variant: str | None = value(
        str, "whose multi-token prediction; by default, that of the script's flags", Effect.MODEL,
        choices=("megatron", "mindspeed-llm"),
    )  # fmt: skip
    add_dense_bias: bool = switch("give attention's output projection a bias", Effect.MODEL)
    add_output_layer_bias: bool = switch("give the output layer a bias", Effect.MODEL)
    geglu: bool = switch("gate the MLP with the exact GELU", Effect.MODEL)

    def predicts_as_mindspeed_llm(self) -> bool:
        return self.mtp_variant == "mindspeed-llm" if self.mtp_variant else bool(self.mindspeed_llm_spec)

    def check(self) -> None:
        kind = self.rope_scaling_type
        if missing := [name for name in _NEEDED_BY_SCALING.get(kind or "", ()) if getattr(self, name) is None]:
            raise ValueError(f"{spell('rope_scaling_type')} {kind} needs {' and '.join(map(spell, missing))}")
        if kind and not self.rope_scaling_factor:
            raise ValueError(f"{spell('rope_scaling_factor')} must be above 0")
        if kind == "llama3" and not 0 < (self.low_freq_factor or 0) < (self.high_freq_factor or 0):
            raise ValueError(f"{spell('low_freq_factor')} must lie between 0 and {spell('high_freq_factor')}")
        if self.add_dense_bias and self.mindspeed_llm_spec not in (None, "phi35_moe_spec"):
            raise ValueError(
                f"MindSpeed-LLM ignores {spell('add_dense_bias')} under {self.mindspeed_llm_spec}: leave one out"
            )

    def configure(self, config: Config) -> None:
        if name := _spec_named(getattr(config, "spec", None)):
            # Without a spec, Megatron's script builds its own layers, dense and MoE by their pattern.
            vars(config).update(spec=None, mindspeed_llm_spec=name)
        if self.multi_head_latent_attention:
            config.multi_latent_attention = True
        if self.qk_rope_head_dim:
            vars(config)["qk_pos_emb_head_dim"] = self.qk_rope_head_dim
        if self.qk_nope_head_dim:
            vars(config)["qk_head_dim"] = self.qk_nope_head_dim
        if self.use_glm_rope:
            config.rotary_interleaved, config.apply_rope_fusion = True, False
        if self.geglu:
            # Megatron's activation is the GELU already, but its fusion with a bias takes the tanh form.
            config.gated_linear_unit, config.bias_activation_fusion = True, False
        if self.rope_scaling_type == "yarn":
            # TransformerEngine's kernel drops the factor of the tables.
            config.apply_rope_fusion = False
        if has_latent_fields(config) and is_dataclass(config):
            _configure_latent(self, config)

    def model_problems(self, config: Config) -> Iterator[str]:
        spec, is_latent = self.mindspeed_llm_spec, bool(config.multi_latent_attention)
        if spec and _SPECS[spec] != is_latent:
            yield f"{spec} {'cannot be combined with' if is_latent else 'needs'} {spell('multi_latent_attention')}"
        if spec == "minicpm_spec" and config.num_moe_experts:
            yield f"{spec} is dense: it cannot be combined with --num-experts"
        if spec and is_latent and (config.add_bias_linear or getattr(config, "add_qkv_bias", False)):
            yield (
                f"Megatron's latent projections have no biases, and those of {spec} would: "
                "it needs --disable-bias-linear, and no --add-qkv-bias"
            )
        if is_latent and has_latent_fields(config):
            latent = (config.kv_lora_rank or 0) + (config.qk_pos_emb_head_dim or 0)
            if (config.q_lora_rank or 0) % (ranks := config.tensor_model_parallel_size) or latent % ranks:
                yield (
                    f"{spell('q_lora_rank')}, and the sum of {spell('kv_lora_rank')} and "
                    f"{spell('qk_pos_emb_head_dim')}, must be multiples of the {ranks} tensor-parallel ranks"
                )
        elif is_latent:
            yield f"{spell('multi_latent_attention')} needs an MLATransformerConfig"

    def run_problems(self, args: Args) -> Iterator[str]:
        def given(name: str) -> Any:
            return getattr(args, name, None)

        if (words := given("spec")) and words[0].startswith("mindspeed_llm."):
            yield f"--spec {' '.join(words)}: of MindSpeed-LLM's specs there is only layer_spec of {', '.join(_SPECS)}"
        if self.geglu:
            for name in filter(given, ("swiglu", "squared_relu", "quick_geglu")):
                yield f"{spell('geglu')} cannot be combined with {spell(name)}"
        is_latent_spec = _SPECS.get(self.mindspeed_llm_spec or "")
        if self.rope_scaling_type or is_latent_spec:
            what = spell("rope_scaling_type") if self.rope_scaling_type else self.mindspeed_llm_spec
            if given("position_embedding_type") != "rope" and not given("use_rotary_position_embeddings"):
                yield f"{what} needs --position-embedding-type rope"
            for name, off in _OTHER_SCALING.items():
                if given(name) not in off:
                    yield f"{what} cannot be combined with {spell(name)}, which is Megatron's way to scale"


def _configure_latent(options: ModelFlags, config: LatentConfig) -> None:
    if getattr(config, name := "original_max_position_embeddings", 0) is None:
        # Megatron fills its config from arguments of the same name, and ours is None unless given.
        setattr(config, name, getattr(type(config), name))
    if options.rope_scaling_type or options.mindspeed_llm_spec:
        # The tables are then ours, and the other fields give only the softmax scale. 0.12 reads `mscale` for that.
        config.rope_type, config.apply_rope_fusion = "rope", False
        config.rotary_scaling_factor = options.rope_scaling_factor if options.rope_scaling_type else 1.0
        config.mscale = config.mscale_all_dim = options.rope_scaling_mscale_all_dim


def _spec_named(words: Sequence[str] | None) -> str | None:
    """Takes the values of `--spec`."""
    return next((name for name in _SPECS if list(words or ()) == [_SPEC_PACKAGE + name, "layer_spec"]), None)


def implied_by_script(given: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The options that follow from Megatron's own flags, where a script of MindSpeed-LLM gives them."""
    if name := _spec_named(given.get("--spec")):
        return {"mindspeed_llm_spec": name}
    if "--mtp-num-layers" in given and "--mtp-variant" not in given and given.keys() & _ONLY_IN_MINDSPEED_LLM:
        return {"mtp_variant": "mindspeed-llm"}
    return {}


class OtherSpecs:
    """Contains the name of every module of MindSpeed-LLM but the specs that we build."""

    def __contains__(self, module: object) -> bool:
        return str(module).startswith("mindspeed_llm.") and str(module).removeprefix(_SPEC_PACKAGE) not in _SPECS
