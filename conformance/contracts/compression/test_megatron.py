"""`--compress-activation` on Megatron's layers: the same bits as stock, in less memory, under any schedule."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from conformance import tolerances
from conformance.compare import assert_identical, assert_saving, assert_share
from conformance.contract import contract
from conformance.contracts.compression.memory import device_growth
from conformance.training import Job, Layout, Model, Run
from conformance.training.comparison import Comparison, arithmetic_options
from mindspeed_npu.megatron.compression import activation_stats

ALL_LAYERS = {"compress_activation": "0"}
# Its hidden states are as small as the vendor's codec takes.
WIDE = Model(hidden=128, ffn=128, heads=2, sequence=64, dropout=0.1)
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
OUR_RECOMPUTE = {"recompute_norm": True, "recompute_activation_function": True}
RECOMPUTES = {
    "none": ({}, {}),
    "full": (FULL, {}),
    "full_block": (FULL | {"recompute_method": "block"}, {}),
    "selective": ({"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]}, {}),
    "megatron_without_output": ({"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}, {}),
    "without_output": ({}, OUR_RECOMPUTE),
    "full_and_without_output": (FULL, OUR_RECOMPUTE),
}


def wide_run(recompute="none", **changes):
    config, options = RECOMPUTES[recompute]
    model = replace(WIDE, config=config, **changes)
    return Run(model=model, options=ALL_LAYERS | options, microbatches=1, microbatch_size=4)


def without_compression(run):
    return replace(run, options={name: value for name, value in run.options.items() if name not in ALL_LAYERS})


def train_beside_stock(subject, run):
    """Returns the bytes that the last microbatch saved, and kept."""
    job = Job(subject, run)
    comparison = Comparison(job, Job(subject, replace(run, options=arithmetic_options(run.options))), subject)
    for batch in range(2):
        comparison.step(batch)
        job.forward_backward(batch, forward_only=True)
    comparison.finish()
    stats = [activation_stats(model) for model in job.models]
    return sum(each.raw_bytes for each in stats), sum(each.stored_bytes for each in stats)


def default_depth(*values):
    return [pytest.param(value, marks=pytest.mark.depth("default")) for value in values]


@contract("compression", ranks=1)
@pytest.mark.parametrize("recompute", ["none", *default_depth(*list(RECOMPUTES)[1:])])
def test_training_is_stocks_under_every_recompute(ranks, recompute):
    ((raw, stored),) = ranks.run(train_beside_stock, wide_run(recompute))
    assert stored < raw


SMALL = Model(layers=4, sequence=32)
LAYOUTS = {
    "1f1b": Run(Layout(pp=2), SMALL, ALL_LAYERS, microbatches=4),
    "interleaved": Run(Layout(pp=2, virtual_stages=2), SMALL, {"compress_activation": "1-2,4"}, microbatches=4),
    "1f1b_full_recompute": Run(Layout(pp=2), replace(SMALL, config=FULL), ALL_LAYERS, microbatches=3),
    "tensor_parallel": Run(Layout(tp=2), replace(SMALL, layers=2), ALL_LAYERS),
    "experts": Run(Layout(ep=2), replace(SMALL, layers=1, experts=4), ALL_LAYERS),
    "frozen": Run(
        Layout(), replace(SMALL, layers=2, tied_embeddings=False, frozen=("embedding", "attention")), ALL_LAYERS
    ),
}


@contract("compression", ranks=2, depth="default")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_is_stocks_in_every_layout(ranks, layout):
    for raw, stored in ranks.run(train_beside_stock, LAYOUTS[layout]):
        assert stored < raw


FUSED_LAYERS = {
    "stock_linears": {},
    "our_layers": {"fused_norm_linear": True, "moe_grouped_gemm": True, "gemm_gradient_accumulation_fusion": True},
}


@contract("compression", ranks=1, depth="default")
@pytest.mark.parametrize("layers", FUSED_LAYERS)
def test_fused_accumulation_still_finds_its_parameters(ranks, layers):
    """Hooks give backward a bare tensor for a saved weight, and the overlapped reduction notices a missing gradient."""
    model = replace(SMALL, layers=2, experts=2, config={"gradient_accumulation_fusion": True})
    ((raw, stored),) = ranks.run(
        train_beside_stock, Run(Layout(), model, ALL_LAYERS | FUSED_LAYERS[layers], overlap=True)
    )
    assert stored < raw


def forward_once(subject, run, torch_checkpoint=None):
    """The bytes that a forward pass of the layers leaves alive, the layers' own account, and the input's gradient."""
    job = Job(subject, run)
    block = job.models[0].decoder
    shape = run.model.sequence, run.microbatch_size, run.model.hidden
    x = subject.place(torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()).requires_grad_()
    future = subject.place(torch.ones(1, 1, shape[0], shape[0], dtype=torch.bool).triu(1))

    def layers(hidden):
        if torch_checkpoint is None:
            return block(hidden, future)
        for layer in block.layers:
            hidden, _ = checkpoint(layer, hidden, future, use_reentrant=torch_checkpoint == "reentrant")
        return hidden

    with torch.no_grad():
        layers(x)  # Megatron keeps buffers from its first call.
    with device_growth(subject.device) as growth:
        loss = layers(x * 1).sum()
    stats = activation_stats(block)
    freed, live = stats.raw_bytes - stats.stored_bytes, growth()
    loss.backward()
    return live, freed, x.grad.cpu()


@contract("compression", ranks=1, depth="default")
@pytest.mark.parametrize("recompute", ["none", "full", "selective", "without_output"])
def test_live_memory_shrinks_as_reported(subject, ranks, recompute):
    run = wide_run(recompute, dropout=0.0, layers=4)
    ((stock, _, _),) = ranks.run(forward_once, without_compression(run))
    if subject.device.type != "cpu":
        ranks.run(forward_once, run)  # The codec keeps its look-up tables from its first call.
    ((ours, freed, _),) = ranks.run(forward_once, run)
    # Under recompute, what lies outside the layers is a large part of the little that is left.
    share = tolerances.ACTIVATION_SHARE if recompute == "none" else None
    what = "layer activations" if recompute == "none" else "what recompute keeps"
    assert_saving(subject, "compression", what, baseline=stock, measured=ours, at_most=share)
    slack = tolerances.ACTIVATION_ACCOUNTING_SLACK * stock
    assert_share("the bytes reported as freed: error", abs(stock - ours - freed), slack)


@contract("compression", ranks=1, depth="default")
@pytest.mark.parametrize("kind", ["reentrant", "hooks"])
def test_torch_checkpoint_around_a_layer_keeps_its_saving(ranks, kind):
    run = wide_run(dropout=0.0)
    ((stock, _, expected),) = ranks.run(forward_once, without_compression(run), kind)
    ((ours, _, actual),) = ranks.run(forward_once, run, kind)
    assert_identical("the input's gradient", actual, expected)
    assert ours <= stock or not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")


def compressed_layer_numbers(subject, run):
    job = Job(subject, run)
    job.forward_backward(0)
    layers = [layer for model in job.models for layer in model.decoder.layers]
    return [layer.layer_number for layer in layers if activation_stats(layer).raw_bytes]


@contract("compression", ranks=2, depth="default")
def test_layers_are_chosen_by_their_global_numbers(ranks):
    run = Run(Layout(pp=2), Model(layers=6), {"compress_activation": "2-4,6"})
    assert list(ranks.run(compressed_layer_numbers, run)) == [[2, 3], [4, 6]]


@contract("compression", ranks=1, depth="default", chip="950")
def test_live_memory_shrinks_as_much_without_the_vendors_codec(subject, ranks):
    """There tensors share calls, and fp32 that was cast up must not lose its gain to its company."""
    test_live_memory_shrinks_as_reported(subject, ranks, "none")
