"""What stock Megatron gets wrong without TransformerEngine works after a bare `enable()`."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from megatron.core import dist_checkpointing

import mindspeed_npu
from conformance.compare import assert_identical, assert_share
from conformance.tolerances import WORKING_ROUNDOFF
from conformance.training import Job, Layout, Model, Run, versions

# Odd sizes, so that buckets other than the last end in padding.
PADDED = Run(model=Model(layers=1, hidden=24, ffn=40, bias=True), overlap=True, bucket_size=1000, microbatches=1)
MOE = Run(Layout(ep=2), Model(layers=1, experts=2), microbatches=1)


def sharded_state(job, sharding, is_loading):
    return versions.sharded_state(job.models, job.optimizer, sharding, loading=is_loading)


def resume(subject, run, steps, sharding, folder):
    first, second = Job(subject, run), Job(subject, replace(run, seed=1))
    second.run = run
    for batch in range(steps):
        first.train(batch)
    first.finish_gather()
    if sharding == "gathered":
        first.optimizer.save_parameter_state(f"{folder}/state")
        torch.distributed.barrier()
        second.models[0].load_state_dict(first.models[0].state_dict())
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        second.optimizer.load_parameter_state(f"{folder}/state")
    else:
        with versions.saving_in_process():
            dist_checkpointing.save(sharded_state(first, sharding, False), folder)
        loaded = dist_checkpointing.load(sharded_state(second, sharding, True), folder)
        second.models[0].load_state_dict(loaded["model0"])
        second.optimizer.load_state_dict(loaded["optimizer"])
    for job in (first, second):
        job.train(steps)
    for name in ("param", "exp_avg", "exp_avg_sq"):
        assert_identical(f"{name} after resuming", second.optimizer_state(name), first.optimizer_state(name))


@pytest.mark.ranks(2)
@pytest.mark.depth("default")
@pytest.mark.parametrize(
    ("run", "steps", "sharding"),
    [
        pytest.param(PADDED, 2, "gathered", id="gathered"),
        pytest.param(Run(model=Model(layers=1, dtype=torch.float32)), 1, "gathered", id="fp32"),
        pytest.param(PADDED, 0, "gathered", id="before the first step"),
        pytest.param(PADDED, 2, "fully_reshardable", id="reshardable, padded buckets"),
        pytest.param(MOE, 2, "dp_reshardable", id="by bucket, chained"),
        pytest.param(replace(MOE, distributed=False), 2, "none", id="not distributed"),
    ],
)
def test_a_run_resumes_bit_for_bit(ranks, tmp_path, run, steps, sharding):
    ranks.run(resume, run, steps, sharding, str(tmp_path))


@pytest.mark.ranks(4)
@pytest.mark.depth("default")
def test_a_run_resumes_if_the_first_stage_has_no_experts(ranks, tmp_path):
    run = Run(Layout(pp=2, ep=2), Model(experts=2, config={"moe_layer_freq": [0, 1]}), microbatches=1)
    ranks.run(resume, run, 1, "fully_reshardable", str(tmp_path))


def save_with_an_empty_shard(subject):
    # Only the final norm trains, and all of it lies in rank 0's shard.
    job = Job(subject, Run(model=Model(layers=1, frozen=("layers", "embedding"))))
    job.train(0)
    job.optimizer.load_state_dict(job.optimizer.state_dict())
    return len(job.optimizer.chained_optimizers[0].get_parameters())


@pytest.mark.ranks(2)
def test_a_rank_that_owns_only_padding_saves_and_loads(ranks):
    assert ranks.run(save_with_an_empty_shard) == [1, 0]


def masters_of_mixed_dtypes(subject):
    class WithFp32Weight(Job):
        def _wrap(self, model):
            with mock.patch.object(model, "bfloat16", return_value=model.bfloat16()):
                for linear in (model.decoder.layers[0].mlp.linear_fc2, model.embedding.word_embeddings):
                    linear.weight.data = linear.weight.data.float()
                return super()._wrap(model)

    for frozen in ((), ("linear_fc2",)):
        job = WithFp32Weight(subject, Run(model=Model(layers=1, frozen=frozen)))
        assert_identical("masters", job.optimizer_state(), job.weights())


@pytest.mark.ranks(1)
def test_fp32_and_bf16_parameters_of_one_group_keep_their_own_state(ranks):
    ranks.run(masters_of_mixed_dtypes)


def norms(subject, distributed):
    job = Job(subject, Run(Layout(tp=2, expert_tp=1), Model(layers=1, experts=2, bias=True), distributed=distributed))
    job.forward_backward(0)
    whole = job.gradients()
    _, norm = job.step()
    assert_share("gradient norm: error", abs(norm - whole.double().norm().item()), len(whole) * WORKING_ROUNDOFF * norm)
    job.optimizer_state()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("distributed", [False, True])
def test_the_biases_of_whole_experts_count_in_the_gradient_norm_on_every_tp_rank(ranks, distributed):
    ranks.run(norms, distributed)


def gradients(subject, run):
    job = Job(subject, run)
    job.forward_backward(0)
    return job.parameter_map.by_key(job.gradients())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "run",
    [
        pytest.param(Run(Layout(tp=2), Model(layers=1, norm="LayerNorm")), id="norms under SP"),
        pytest.param(Run(Layout(tp=2), Model(layers=1, experts=4)), id="uneven gather of expert TP"),
        pytest.param(Run(model=Model(layers=1, experts=2, bias=True)), id="experts with biases"),
        pytest.param(Run(Layout(tp=2, expert_tp=1), Model(layers=1, experts=2)), id="whole experts on TP ranks"),
    ],
)
def test_every_parameter_gets_a_gradient_that_its_replicas_agree_on(ranks, run):
    assert all(gradient.any() for gradient in ranks.run(gradients, run)[0].values())


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("norm", "config"),
    [
        ("LayerNorm", {"layernorm_zero_centered_gamma": True, "persist_layer_norm": True}),
        ("RMSNorm", {"layernorm_zero_centered_gamma": True}),
        ("LayerNorm", {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}),
        ("LayerNorm", {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}),
        ("RMSNorm", {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}),
    ],
    ids=[
        "zero-centred LayerNorm",
        "zero-centred RMSNorm",
        "recomputed norms",
        "recomputed MLP",
        "full recompute with dropout",
    ],
)
def test_settings_that_change_no_gradient(ranks, norm, config):
    ranks.run(same_gradients, Model(layers=1, norm=norm, bias=True, dropout=0.1, dtype=torch.float32), config)


def same_gradients(subject, model, config):
    plain, changed = Job(subject, Run(model=model)), Job(subject, Run(model=replace(model, config=config)))
    weights = plain.weights()
    for key, values in plain.parameter_map.by_key(weights).items():
        if changed.config.layernorm_zero_centered_gamma and key.endswith(("norm.weight", "norm_weight")):
            values -= 1
    changed.parameter_map.fill(changed.weight_parts(), weights)
    for job in (plain, changed):
        job.forward_backward(0)
    assert_identical("gradients", changed.gradients(), plain.gradients())


def saved_step(subject):
    job = Job(subject, Run(model=Model(layers=1, frozen=("layers", "embedding"))))
    for batch in range(2):
        job.train(batch)
    return {int(group["step"]) for group in job.optimizer.state_dict()["optimizer"]["param_groups"]}


@pytest.mark.ranks(2)
def test_a_rank_that_owns_only_padding_counts_the_same_steps(ranks):
    assert ranks.run(saved_step) == [{2}, {2}]


def build_with_fused_accumulation(subject):
    mindspeed_npu.disable()
    job = Job(subject, Run(model=Model(layers=1, config={"gradient_accumulation_fusion": True})))
    return job.models[0].output_layer.gradient_accumulation_fusion


@pytest.mark.ranks(1)
def test_stock_layers_take_fused_accumulation_from_the_first_enable_on(ranks):
    assert ranks.run(build_with_fused_accumulation) == [True]
