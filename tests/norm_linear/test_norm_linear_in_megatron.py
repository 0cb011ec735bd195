"""The fused layer in a Megatron model: which specs get it, and which checkpoints it loads."""

import copy
import io
from dataclasses import replace

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer

from conformance.compare import assert_identical
from conformance.contracts.norm_linear.layers import building, fused_layer
from conformance.training import Job, Layout, Model, Run, versions
from mindspeed_npu import CheckpointWithoutOutput
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.layernorm_linear import LayerNormColumnParallelLinear, adapt_submodules

FUSED = {"fused_norm_linear": True}
GATED_WITH_BIASES = Model(norm="LayerNorm", bias=True)


def test_only_stock_pairs_are_fused_and_the_spec_is_left_alone():
    def fused_norms(submodules):
        before = copy.deepcopy(submodules)
        adapted = adapt_submodules(submodules, None, Options(**FUSED))
        assert submodules == before
        return [name for name in ("input_layernorm", "pre_mlp_layernorm") if getattr(adapted, name) is IdentityOp]

    dense = get_gpt_layer_local_spec().submodules
    assert fused_norms(dense) == ["input_layernorm", "pre_mlp_layernorm"]
    assert fused_norms(get_gpt_layer_local_spec(num_experts=2).submodules) == ["input_layernorm"]
    assert fused_norms(get_gpt_layer_local_spec(multi_latent_attention=True).submodules) == ["pre_mlp_layernorm"]
    assert fused_norms(replace(dense, input_layernorm=torch.nn.GroupNorm)) == ["pre_mlp_layernorm"]


def test_transformer_engines_layer_is_replaced():
    submodules = replace(get_gpt_layer_local_spec().submodules, input_layernorm=IdentityOp)
    submodules.self_attention.submodules.linear_qkv = type("TELayerNormColumnParallelLinear", (), {})
    adapted = adapt_submodules(submodules, None, Options(**FUSED))
    assert adapted.self_attention.submodules.linear_qkv is LayerNormColumnParallelLinear


def load_stock_state_dict(subject, model):
    stock, fused = Job(subject, Run(model=model, seed=1)), Job(subject, Run(model=model, options=FUSED))
    state = stock.models[0].state_dict()
    keys = list(state)
    fused.models[0].load_state_dict(state, strict=True)
    assert list(state) == keys
    assert_identical("weights", fused.weights(), stock.weights())


@pytest.mark.ranks(1)
@pytest.mark.parametrize("model", [GATED_WITH_BIASES, Model(experts=2)], ids=["dense", "moe"])
def test_a_stock_state_dict_loads(ranks, model):
    ranks.run(load_stock_state_dict, model)


def load_odd_state_dicts(subject):
    with building(subject, model=GATED_WITH_BIASES) as config:
        layer = fused_layer(config)
    state = {name: torch.randn_like(parameter) for name, parameter in layer.named_parameters()}
    for extra in (
        {},
        *({"_extra_state": value} for value in (None, io.BytesIO(b"x"), torch.ones(3, dtype=torch.uint8))),
    ):
        layer.load_state_dict({**state, **extra}, strict=True)
    for name, parameter in layer.named_parameters():
        assert_identical(name, parameter, state[name])
        assert layer.load_state_dict({k: v for k, v in state.items() if k != name}, strict=False).missing_keys == [name]
    assert layer.load_state_dict({**state, "my_extra_state": None}, strict=False).unexpected_keys == ["my_extra_state"]
    assert set(layer.sharded_state_dict()) == {*state, "_extra_state"}


@pytest.mark.ranks(1)
def test_extra_state_is_forgiven_and_no_other_key(ranks):
    ranks.run(load_odd_state_dicts)


def cross(subject, saved, loaded, folder):
    source = Job(subject, replace(saved, model=GATED_WITH_BIASES, seed=1))
    with versions.saving_in_process():
        dist_checkpointing.save(source.models[0].sharded_state_dict(), folder)
    expected = source.weights()
    target = Job(subject, replace(loaded, model=GATED_WITH_BIASES))
    (model,) = target.models
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), folder, strict="raise_all"))
    assert_identical("weights", target.weights(), expected)


@pytest.mark.ranks(2)
@pytest.mark.depth("default")
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [(Run(), Run(Layout(tp=2), options=FUSED)), (Run(Layout(tp=2), options=FUSED), Run(Layout(pp=2)))],
    ids=["stock-to-fused", "fused-to-stock"],
)
def test_distributed_checkpoints_cross_and_reshard(ranks, saved, loaded, tmp_path):
    ranks.run(cross, saved, loaded, str(tmp_path))


def resume_with_the_flag(subject, folder):
    def sharded(job, loading=False):
        return versions.sharded_state(job.models, job.optimizer, "fully_reshardable", loading=loading)

    stock = Job(subject, Run(model=GATED_WITH_BIASES, seed=1))
    stock.train(0)
    with versions.saving_in_process():
        dist_checkpointing.save(sharded(stock), folder)
    fused = Job(subject, Run(model=GATED_WITH_BIASES, options=FUSED))
    fused.optimizer.load_state_dict(dist_checkpointing.load(sharded(fused, loading=True), folder)["optimizer"])
    for name in ("param", "exp_avg", "exp_avg_sq"):
        assert_identical(name, fused.optimizer_state(name), stock.optimizer_state(name))


@pytest.mark.ranks(2)
@pytest.mark.depth("default")
def test_stocks_reshardable_optimizer_state_loads(ranks, tmp_path):
    ranks.run(resume_with_the_flag, str(tmp_path))


def rerun_model_parallel_dropout(subject):
    def dropout(x):
        with get_cuda_rng_tracker().fork():
            return torch.nn.functional.dropout(x)

    x = torch.ones(64, device=subject.device, requires_grad=True)
    results = []
    for recompute in (False, True):
        with building(subject):
            checkpoint = CheckpointWithoutOutput()
            y = (checkpoint.checkpoint(dropout, x) if recompute else dropout(x)).square()
            checkpoint.discard_output_and_register_recompute(y)
            dropout(x)
            results.append(torch.cat([*torch.autograd.grad(y.sum(), x), dropout(x)]))
    assert_identical("the gradient and the next mask", *results)


@pytest.mark.ranks(1)
def test_recompute_rewinds_megatrons_generators(ranks):
    ranks.run(rerun_model_parallel_dropout)


def copy_a_recomputing_layer(subject):
    with building(subject, recompute_norm=True, recompute_activation_function=True) as config:
        layer = TransformerLayer(config, get_gpt_layer_local_spec().submodules).to(subject.device, torch.bfloat16)
    original = layer.input_layernorm
    twin = copy.deepcopy(original)
    twin.weight.data.mul_(2)
    x = torch.randn(2, config.hidden_size).to(subject.device, torch.bfloat16)
    assert_identical("the copy's output", twin(x), original(x) * 2)


@pytest.mark.ranks(1)
def test_a_copy_of_a_recomputed_norm_uses_its_own_weight(ranks):
    ranks.run(copy_a_recomputing_layer)


def call_the_mlp_otherwise(subject, name, value):
    with building(subject, recompute_norm=True) as config:
        # Set afterwards, since not every release has the field.
        setattr(config, name, value)
        with pytest.raises(ValueError, match=f"--recompute-norm.*{name}"):
            TransformerLayer(config, get_gpt_layer_local_spec().submodules)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("setting", [("mlp_chunks_for_training", 2), ("overlap_moe_expert_parallel_comm", True)])
def test_a_recomputed_norm_needs_one_call_of_the_mlp(ranks, setting):
    ranks.run(call_the_mlp_otherwise, *setting)
