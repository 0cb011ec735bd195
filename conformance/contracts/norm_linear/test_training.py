"""The flags of norm + linear and of recompute in a whole GPT, against stock Megatron."""

from dataclasses import replace

import pytest
import torch
from megatron.core.transformer.transformer_layer import TransformerLayer

from conformance.compare import assert_identical, assert_saving
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE
from conformance.meters import NewStorages
from conformance.training import Job, Layout, Model, Run, compare_with_stock
from mindspeed_npu.backends import kernel_usage

FUSED = {"fused_norm_linear": True}
MC2 = {"use_ascend_mc2": True}
RECOMPUTE = {"recompute_norm": True, "recompute_activation_function": True}
GPT2 = Model(norm="LayerNorm", activation="gelu", bias=True, dropout=0.1)
CENTERED = {"layernorm_zero_centered_gamma": True}
SHARED_EXPERTS = Model(experts=4, dropout=0.1, config={"moe_shared_expert_intermediate_size": 16})


def on(size, run, *rest, depth="default", id):
    return pytest.param(run, *rest, id=id, marks=[pytest.mark.ranks(size), pytest.mark.depth(depth)])


def train(subject, run, baseline=None):
    before = kernel_usage()
    compare_with_stock(subject, run, baseline=baseline)
    return {use.kernel for use in kernel_usage() - before}


@contract(FEATURE)
@pytest.mark.parametrize(
    ("run", "kernel"),
    [
        on(2, Run(Layout(tp=2), GPT2, FUSED), "norm.backward", depth="quick", id="tp-sp"),
        on(
            2,
            Run(Layout(tp=2, sequence_parallel=False), Model(config=CENTERED), FUSED),
            "norm.backward",
            id="tp-zero-centred",
        ),
        on(
            2,
            Run(Layout(tp=2), Model(experts=4, config={"qk_layernorm": True, **CENTERED}), {"use_fused_rmsnorm": True}),
            "norm.backward",
            id="fused-rmsnorm",
        ),
        on(
            2,
            Run(model=Model(config={"gradient_accumulation_fusion": True}), options=FUSED, overlap=True),
            "linear.accumulate_wgrad",
            id="accumulation",
        ),
        on(
            2,
            Run(
                Layout(tp=2),
                Model(frozen=("qkv.weight", "fc1.weight", "fc2.weight"), config={"gradient_accumulation_fusion": True}),
                MC2 | RECOMPUTE,
            ),
            "linear.matmul_reduce_scatter",
            id="mc2-frozen",
        ),
        on(2, Run(Layout(tp=2), GPT2, MC2), "linear.matmul_reduce_scatter", id="mc2"),
    ],
)
def test_training_agrees_with_stock(ranks, run, kernel):
    assert all(kernel in used for used in ranks.run(train, run))


@contract(FEATURE)
@pytest.mark.parametrize(
    ("run", "baseline"),
    [
        on(2, Run(Layout(tp=2), GPT2), {}, depth="quick", id="stock-layers"),
        on(2, Run(Layout(tp=2), Model(bias=True, config={"bias_activation_fusion": True})), FUSED, id="fused-layers"),
        on(2, Run(Layout(ep=2), SHARED_EXPERTS), {}, id="sequential-and-shared-experts"),
        on(1, Run(model=Model(experts=2, bias=True)), {}, id="experts-with-biases"),
        on(2, Run(Layout(ep=2), SHARED_EXPERTS), {"moe_grouped_gemm": True}, id="grouped-experts"),
        on(
            1,
            Run(
                model=replace(
                    GPT2,
                    config={"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
                )
            ),
            {},
            id="inside-full-recompute",
        ),
    ],
)
def test_recompute_changes_no_bit(ranks, run, baseline):
    ranks.run(train, replace(run, options={**baseline, **RECOMPUTE}), baseline)


def defer(subject, run):
    gradients = []
    for deferred in (False, True):
        config = {"gradient_accumulation_fusion": True, "defer_embedding_wgrad_compute": deferred}
        job = Job(subject, replace(run, model=replace(run.model, config=config)))
        job.forward_backward(0)
        gradients.append(job.gradients())
    assert_identical("deferred gradients", gradients[1], gradients[0])


@contract(FEATURE)
@pytest.mark.parametrize(
    "run",
    [
        on(2, Run(Layout(pp=2), Model(experts=4), FUSED), id="beside-stock-linears"),
        on(2, Run(Layout(pp=2), Model(tied_embeddings=False), FUSED, microbatches=1), id="one-microbatch"),
        on(4, Run(Layout(tp=2, pp=2), options=MC2), depth="deep", id="tp-sp"),
    ],
)
def test_deferring_the_embeddings_weight_gradient_changes_no_bit(ranks, run):
    ranks.run(defer, run)


def kept_bytes(subject, run):
    job = Job(subject, run)
    tokens = job.tokens(0)[0]
    # The first call fills caches, such as the rotary angles.
    job.forward(job.chunks[0], tokens)
    with NewStorages(subject.device) as storages:
        loss = job.forward(job.chunks[0], tokens)
    kept = storages.live_bytes()
    loss.sum().backward()
    return kept


@contract(FEATURE, ranks=1, depth="default")
@pytest.mark.parametrize("baseline", [{}, FUSED], ids=["stock-layers", "fused-layers"])
def test_recompute_frees_the_outputs(subject, ranks, baseline):
    run = Run(model=Model(hidden=128, ffn=256, sequence=64), microbatch_size=4)
    model = run.model
    tokens = model.sequence * run.microbatch_size
    (plain,) = ranks.run(kept_bytes, replace(run, options=baseline))
    for flag, width in (("recompute_norm", 2 * model.hidden), ("recompute_activation_function", model.ffn)):
        (measured,) = ranks.run(kept_bytes, replace(run, options={**baseline, flag: True}))
        freed = model.layers * tokens * width * model.dtype.itemsize
        what = f"GPT activations, by --{flag.replace('_', '-')}"
        assert_saving(subject, FEATURE, what, baseline=plain, measured=measured, at_most=(plain - freed) / plain)


def freeing_layers(subject, run):
    """The numbers of this rank's layers that free the activation's output, and of those that free the norm's."""
    job = Job(subject, run)
    layers = [module for model in job.models for module in model.modules() if isinstance(module, TransformerLayer)]
    freeing = {"linear_fc2": [], "linear_fc1": []}
    for layer in layers:
        seen = {}
        for name in freeing:
            getattr(layer.mlp, name).register_forward_pre_hook(lambda _, args, s=seen, n=name: s.update({n: args[0]}))
        layer(torch.ones(4, 1, run.model.hidden, dtype=run.model.dtype, device=subject.device))
        for name, numbers in freeing.items():
            numbers += [layer.layer_number] if seen[name].untyped_storage().nbytes() == 0 else []
    return tuple(freeing.values())


BLOCK = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
TWO_CHUNKS = Layout(pp=2, virtual_stages=2)


@contract(FEATURE, ranks=2, depth="default")
@pytest.mark.parametrize(
    ("layout", "config", "per_rank", "activation", "norm"),
    [
        pytest.param(Layout(pp=2), {}, False, [[1, 2, 3], [5, 6, 7]], [[1], [5]], id="per-stage"),
        pytest.param(Layout(pp=2), BLOCK, False, [[2, 3, 4], [6, 7, 8]], [[2], [6]], id="after-full-recompute"),
        pytest.param(TWO_CHUNKS, {}, False, [[1, 2, 5, 6], [3, 4, 7, 8]], [[1, 5], [3, 7]], id="per-chunk"),
        pytest.param(TWO_CHUNKS, {}, True, [[1, 2, 5], [3, 4, 7]], [[1], [3]], id="per-rank"),
        pytest.param(
            Layout(pp=2),
            {"num_layers_in_first_pipeline_stage": 3},
            False,
            [[1, 2, 3], [4, 5, 6]],
            [[1], [4]],
            id="uneven",
        ),
    ],
)
def test_the_counts_select_the_first_layers_of_each_stage(ranks, layout, config, per_rank, activation, norm):
    counts = {"recompute_activation_function_num_layers": 3, "recompute_norm_num_layers": 1}
    options = {**RECOMPUTE, **counts, "enable_recompute_layers_per_pp_rank": per_rank}
    run = Run(layout, Model(layers=8, config=config), options)
    assert ranks.run(freeing_layers, run) == list(zip(activation, norm, strict=True))
