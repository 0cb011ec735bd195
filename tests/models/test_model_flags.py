"""What the flags of the architecture imply and refuse, with no model."""

from argparse import Namespace

import pytest
from megatron.core.transformer import MLATransformerConfig

from mindspeed_npu.megatron.command_line import flags_in, options_on_command_line
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.models import ModelFlags
from mindspeed_npu.megatron.flags.refused import unsupported

PACKAGE = "mindspeed_llm.tasks.models.spec"
YARN = "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 4096"
LLAMA3 = "--rope-scaling-type llama3 --original-max-position-embeddings 8192"
DEEPSEEK = f"--spec {PACKAGE}.deepseek_spec layer_spec"


def options_of(flags):
    return Options.from_names(options_on_command_line(flags.split()))


def latent_config(**keywords):
    return MLATransformerConfig(
        **{"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "add_bias_linear": False, **keywords}
    )


@pytest.mark.parametrize(
    ("module", "is_unsupported", "is_left"),
    [(f"{PACKAGE}.qwen3_spec", False, False), (f"{PACKAGE}.new_spec", True, True), ("mine.qwen3_spec", False, True)],
)
def test_a_spec_is_built_or_refused_or_left_to_megatron(module, is_unsupported, is_left):
    flags, args = f"--spec {module} layer_spec", Namespace(spec=[module, "layer_spec"])
    ModelFlags.configure(options_of(flags), args)
    assert list(unsupported(flags_in(flags.split()))) == [f"--spec {module}"] * is_unsupported
    assert (args.spec is not None) == is_left
    assert options_of(flags).mindspeed_llm_spec == (None if is_left else "qwen3_spec")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        (DEEPSEEK, True),
        ("--first-k-dense-replace 1", True),
        (f"{DEEPSEEK} --mtp-variant megatron", False),
        ("--norm-topk-prob --mtp-variant megatron", False),
    ],
)
def test_a_script_gets_the_mtp_of_its_own_framework(flags, expected):
    assert options_of(f"--mtp-num-layers 1 {flags}").predicts_as_mindspeed_llm() == expected


def test_old_spellings_set_megatrons_arguments():
    args = Namespace()
    ModelFlags.configure(options_of("--multi-head-latent-attention --qk-rope-head-dim 8 --qk-nope-head-dim 6"), args)
    assert args == Namespace(multi_latent_attention=True, qk_pos_emb_head_dim=8, qk_head_dim=6)


def test_megatrons_own_yarn_is_left_alone():
    config, stock = latent_config(), latent_config()
    if hasattr(config, "original_max_position_embeddings"):
        # As from a command line that has our flag of that name.
        config.original_max_position_embeddings = None
    ModelFlags.configure(Options(), config)
    for name in ("rope_type", "rotary_scaling_factor", "mscale", "original_max_position_embeddings"):
        assert getattr(config, name, None) == getattr(stock, name, None)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--rope-scaling-type yarn", "--rope-scaling-original-max-position-embeddings"),
        (f"{YARN} --rope-scaling-factor 0", "--rope-scaling-factor"),
        (LLAMA3, "--high-freq-factor"),
        (f"{LLAMA3} --low-freq-factor 4 --high-freq-factor 4", "--low-freq-factor"),
        (f"{DEEPSEEK} --add-dense-bias", "--add-dense-bias"),
    ],
)
def test_bad_options_are_named(flags, named):
    with pytest.raises(ValueError, match=named):
        options_of(flags)


@pytest.mark.parametrize(
    ("flags", "args", "named"),
    [
        (YARN, {"position_embedding_type": "learned_absolute"}, "--position-embedding-type"),
        (YARN, {"use_rope_scaling": True}, "--use-rope-scaling"),
        (DEEPSEEK, {"rotary_scaling_factor": 40.0}, "--rotary-scaling-factor"),
        ("--geglu", {"swiglu": True}, "--swiglu"),
        ("", {"spec": [f"{PACKAGE}.qwen3_spec", "other"]}, "only layer_spec"),
    ],
)
def test_bad_arguments_are_named(flags, args, named):
    (problem,) = ModelFlags.run_problems(options_of(flags), Namespace(**{"position_embedding_type": "rope", **args}))
    assert named in problem


@pytest.mark.parametrize(
    ("flags", "config", "named"),
    [
        (DEEPSEEK, {"multi_latent_attention": False}, "needs multi_latent_attention"),
        (DEEPSEEK, {"add_qkv_bias": True}, "--add-qkv-bias"),
        (f"--spec {PACKAGE}.qwen3_spec layer_spec", {}, "cannot be combined with multi_latent_attention"),
        (f"--spec {PACKAGE}.minicpm_spec layer_spec", {"num_moe_experts": 2}, "--num-experts"),
        ("", {"tensor_model_parallel_size": 2, "kv_lora_rank": 33}, "--kv-lora-rank"),
    ],
)
def test_bad_models_are_named(flags, config, named):
    (problem,) = ModelFlags.model_problems(options_of(flags), latent_config(**config))
    assert named in problem
