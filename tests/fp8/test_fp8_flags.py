"""From flags and configs to factories: what runs in 8 bits, what is refused, and what is said about the rest."""

import copy
import logging
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from megatron.core import parallel_state
from megatron.core.enums import Fp8Recipe
from megatron.core.transformer import TransformerConfig
from torch import nn

from conformance.compare import assert_identical
from conformance.contracts.fp8.test_training import factories_of
from conformance.training import Job, Model, Run
from mindspeed_npu.fp8 import Recipe
from mindspeed_npu.megatron import fp8
from mindspeed_npu.megatron.features import Options


def config(**fields):
    return TransformerConfig(num_layers=2, hidden_size=8, num_attention_heads=2, **fields)


def test_an_option_outranks_the_config():
    given = config(fp8="e4m3", fp8_recipe=Fp8Recipe.delayed, fp8_margin=2, fp8_amax_history_len=5)
    assert fp8.recipe_of(given, Options()) == Recipe("e4m3", margin=2, amax_history_len=5)
    options = Options(fp8_format="hybrid", fp8_margin=0, fp8_interval=3, fp8_amax_compute_algo="max")
    assert fp8.recipe_of(given, options) == Recipe("hybrid", "delayed", 0, 3, 5, "max")
    assert fp8.recipe_of(config(), Options(fp8_margin=2)) is None


def test_hifloat8_is_tensorwise_unless_the_config_insists():
    assert fp8.recipe_of(config(), Options(fp8_format="hif8")) == Recipe("hif8", "tensorwise")
    with pytest.raises(ValueError, match=r"fp8_format.*fp8_recipe"):
        fp8.recipe_of(config(fp8="hif8", fp8_recipe="delayed"), Options())


def test_a_claimed_format_is_off_for_megatron_and_survives_copies():
    given = config(fp8="hybrid")
    fp8.recipe_of(given, Options())
    for copied in (given, copy.deepcopy(given), replace(given, num_layers=4)):
        assert not copied.fp8
        assert copied.fp8 == "hybrid"
        assert fp8.recipe_of(copied, Options()) == Recipe("hybrid")


def test_an_installed_transformer_engine_keeps_the_config_unless_our_flag_is_given():
    given = config(fp8="hybrid")
    with mock.patch.object(fp8, "find_spec", {"transformer_engine": object()}.get):
        assert fp8.recipe_of(given, Options()) is None
        assert given.fp8
        assert fp8.recipe_of(given, Options(fp8_format="hybrid")) == Recipe("hybrid")


@pytest.mark.parametrize("name", ["fp8_param", "fp8_dot_product_attention", "fp8_multi_head_attention", "fp4"])
def test_what_needs_transformer_engine_is_refused_by_both_names(name):
    given = config(fp8="e4m3")
    setattr(given, name, True)
    with pytest.raises(ValueError, match=f"fp8_format.*{name}"):
        fp8.recipe_of(given, Options())


def with_warnings(function, *arguments):
    fp8._warn_once.cache_clear()
    with mock.patch.object(logging.getLogger("mindspeed_npu"), "warning") as warning:
        result = function(*arguments)
    return result, [call.args[0] for call in warning.call_args_list if "fp8_format" in call.args[0]]


@pytest.mark.parametrize("factory", [fp8.dense_factory, fp8.grouped_factory])
def test_our_layers_say_that_transformer_engine_does_not_quantize_them(factory):
    with mock.patch.object(fp8, "find_spec", {"transformer_engine": object()}.get):
        chosen, (said,) = with_warnings(factory, config(fp8="hybrid"), Options(), mock.sentinel.plain)
    assert chosen is mock.sentinel.plain
    assert "unquantized" in said


@pytest.mark.parametrize("factory", [fp8.dense_factory, fp8.grouped_factory])
@pytest.mark.parametrize(("is_parallel", "tp_only"), [(False, False), (True, False), (True, True)])
def test_a_history_spans_the_group_that_megatron_names_for_it(monkeypatch, factory, is_parallel, tp_only):
    group = mock.Mock(size=lambda: 2)
    monkeypatch.setattr(parallel_state, "model_parallel_is_initialized", lambda: is_parallel)
    monkeypatch.setattr(parallel_state, "get_data_parallel_world_size", lambda: 1)
    monkeypatch.setattr(parallel_state, "get_amax_reduction_group", ask := mock.Mock(return_value=group))
    chosen = factory(config(fp8="e4m3", tp_only_amax_red=tp_only), Options(), None)
    assert {history._group for history in chosen._histories.values()} == {group if is_parallel else None}
    assert ask.mock_calls == [mock.call(with_context_parallel=True, tp_only_amax_red=tp_only)] * is_parallel


@pytest.mark.parametrize(
    ("experts", "options", "expected"),
    [
        (False, {}, ["quantize in Linear", "quantize in Bilinear"]),
        (True, {}, ["without moe_grouped_gemm (--moe-grouped-gemm)", "quantize in Linear"]),
        (True, {"moe_grouped_gemm": True, "moe_bmm_mc2": True}, ["under moe_bmm_mc2 (--moe-bmm-mc2)", "in Linear"]),
        (True, {"use_gmm_fp8": False}, ["quantize in Linear"]),
    ],
)
def test_each_block_that_stays_in_16_bits_is_named(experts, options, expected):
    layer = SimpleNamespace(config=config(fp8="e4m3"), self_attention=nn.Linear(1, 1), mlp=nn.Bilinear(1, 1, 1))
    if experts:
        layer.mlp.experts = nn.Identity()
    _, said = with_warnings(fp8.adapt_layer, layer, Options(**options))
    assert [message.endswith(ending) for message, ending in zip(said, expected, strict=True)] == [True] * len(said)
    layer.self_attention = layer.mlp = nn.Identity()
    assert with_warnings(fp8.adapt_layer, layer, Options(**options))[1] == []


@pytest.mark.parametrize(("given", "used"), [("delayed", "tensorwise"), ("mxfp8", "mxfp8")])
def test_sequential_experts_keep_no_history(given, used):
    with mock.patch("mindspeed_npu.megatron.fp8.sequential.quantize_linears") as quantize:
        fp8._quantize_sequential(SimpleNamespace(config=config()), Recipe("hybrid", given))
    assert repr(quantize.call_args.args[1]()) == f"Fp8DenseFactory({Recipe('hybrid', used)!r})"


def build(subject, model, options):
    job, said = with_warnings(Job, subject, Run(model=model, options=options))
    assert job.train(0).isfinite().all()
    return sorted(factories_of(job)), said


QKV, FC1 = "self_attention.linear_qkv.start_matmuls", "mlp.linear_fc1.start_matmuls"
EXPERTS = ["mlp.experts.start_fc1", "mlp.experts.start_fc2"]
SEQUENTIAL = [f"mlp.experts.local_experts.{expert}.linear_fc{n}.start_matmuls" for expert in (0, 1) for n in (1, 2)]
CAPACITY = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
ON, GROUPED = {"fp8_format": "e4m3"}, {"moe_grouped_gemm": True}
SHARED = {"fp8": "hybrid", "fp8_recipe": "mxfp8", "moe_shared_expert_intermediate_size": 16}


@pytest.mark.ranks(1)
@pytest.mark.depth("default")
@pytest.mark.parametrize(
    ("model", "options", "expected", "warning"),
    [
        (Model(layers=1, config={"fp8": "e4m3"}), {}, [FC1, QKV], None),
        (Model(layers=1, experts=2, config=SHARED), GROUPED, [*EXPERTS, QKV], None),
        (Model(layers=1, experts=2), ON | GROUPED | {"use_gmm_fp8": False}, [QKV], None),
        (Model(layers=1, experts=2, config={"fp8": "e4m3"}), {}, [*SEQUENTIAL, QKV], None),
        (Model(layers=1, experts=2, config=CAPACITY), ON | GROUPED | {"moe_bmm_mc2": True}, [QKV], "moe_bmm_mc2"),
    ],
    ids=["by the config alone", "with shared experts", "experts kept out", "sequential experts", "fixed capacity"],
)
def test_which_matmuls_are_quantized(ranks, model, options, expected, warning):
    ((names, said),) = ranks.run(build, model, options)
    assert names == [f"decoder.layers.0.{name}" for name in expected]
    assert [warning in message for message in said] == ([True] if warning else [])


@pytest.mark.ranks(1)
@pytest.mark.depth("default")
def test_the_first_and_last_layers_can_stay_in_16_bits(ranks):
    model = Model(layers=4, experts=2, config={"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 2})
    assert ranks.run(build, model, ON | GROUPED) == [([f"decoder.layers.2.{name}" for name in (*EXPERTS, QKV)], [])]


def compare_weight_gradients(subject, options):
    """One layer's activations and their gradients do not depend on how its weight gradients are computed."""
    model = Model(layers=1, experts=2)
    jobs = [Job(subject, Run(model=replace(model, config={"fp8_wgrad": on}), options=options)) for on in (True, False)]
    assert_identical("losses", *(job.forward_backward(0) for job in jobs))
    quantized, plain = (job.parameter_map.by_key(job.gradients()) for job in jobs)
    return sorted(key.split(".", 2)[2] for key in plain if not plain[key].equal(quantized[key]))


@pytest.mark.ranks(1)
@pytest.mark.depth("default")
@pytest.mark.parametrize("options", [ON | GROUPED, ON], ids=["grouped", "sequential"])
def test_fp8_wgrad_changes_the_weight_gradients_alone(ranks, options):
    experts = [f"mlp.experts.experts.linear_fc{number}.weight" for number in (1, 2)]
    assert ranks.run(compare_weight_gradients, options) == [[*experts, "self_attention.linear_qkv.weight"]]
