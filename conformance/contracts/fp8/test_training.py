"""8-bit training in real Megatron: against stock, under every kind of recompute, and through checkpoints."""

from dataclasses import replace

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.fp8.recipes import BOTH_LAYERS
from conformance.training import Job, Layout, Model, Run, versions
from conformance.training.comparison import Comparison
from conformance.training.formulas.fp8 import Matmuls, factories_of, with_its_baseline
from conformance.training.groups import from_every_rank
from mindspeed_npu.backends import kernel_usage

DENSE = Model(norm="LayerNorm", bias=True)
MOE = Model(experts=4)
ONE_LAYER = replace(MOE, layers=1)
DELAYED = {"fp8_format": "hybrid", "fp8_margin": 1, "fp8_amax_history_len": 3, "fp8_amax_compute_algo": "max"}
GROUPED = {"moe_grouped_gemm": True}


def case(name, run, *more, ranks=2, depth="default"):
    return pytest.param(run, *more, id=name, marks=[pytest.mark.ranks(ranks), pytest.mark.depth(depth)])


def current(format, recipe, **options):
    return {"fp8_format": format, "fp8_recipe": recipe, **options}


def scaling_states(job):
    return {name: factory.scaling_state() for name, factory in factories_of(job).items()}


def train_beside_stock(subject, run):
    candidate, stock = with_its_baseline(subject, run)
    matmuls = Matmuls()
    matmuls.follow(candidate)
    layers = run.model.layers // run.layout.pp
    groups = 1 if "moe_grouped_gemm" in run.options else (run.model.experts or 0) // run.layout.ep
    assert len(matmuls.recordings) == layers * (1 + 2 * groups if run.model.experts else 2), "a layer is not in 8 bits"
    comparison = Comparison(candidate, stock, subject)
    for batch in range(2):
        comparison.step(batch)
    comparison.finish()
    for name, recording in matmuls.recordings.items():
        assert [len(call.matmuls) for call in recording.calls] == 2 * run.microbatches * [3], name
    matmuls.judge()


BIASED = replace(MOE, layers=1, bias=True)
ACCUMULATING = replace(MOE, layers=1, experts=2, config={"gradient_accumulation_fusion": True})
FUSED = {**GROUPED, "gemm_gradient_accumulation_fusion": True}
ALL_TO_ALL = {**FUSED, "moe_alltoall_overlap_comm": True}
ALL_GATHER = {**GROUPED, "moe_allgather_overlap_comm": True}


@contract(BOTH_LAYERS)
@pytest.mark.parametrize(
    "run",
    [
        case("delayed-ep", Run(Layout(ep=2), MOE, DELAYED | ALL_TO_ALL), depth="quick"),
        case("delayed-tp-mc2", Run(Layout(tp=2), DENSE, DELAYED | {"use_ascend_mc2": True})),
        case("delayed-pp", Run(Layout(pp=2), DENSE, DELAYED | {"fp8_interval": 2}, microbatches=3)),
        case("delayed-tp-only", Run(Layout(), replace(DENSE, config={"tp_only_amax_red": True}), DELAYED)),
        case("sequential-ep", Run(Layout(ep=2), BIASED, DELAYED | {"recompute_activation_function": True})),
        case("sequential-tp", Run(Layout(tp=2), ACCUMULATING, current("hybrid", "mxfp8", prof_file="unused"))),
        case("hif8-dp", Run(Layout(), ONE_LAYER, current("hif8", "tensorwise", **FUSED))),
        case("mxfp8-tp", Run(Layout(tp=2), MOE, current("e4m3", "mxfp8", **GROUPED)), depth="deep"),
        case(
            "blockwise-ep",
            Run(Layout(ep=2), replace(ONE_LAYER, dispatcher="allgather"), current("hybrid", "blockwise", **ALL_GATHER)),
        ),
        case("delayed-tp-ep", Run(Layout(tp=2, ep=2), ONE_LAYER, DELAYED | GROUPED), ranks=4),
        case("delayed-pp-cp", Run(Layout(pp=2, cp=2), DENSE, DELAYED), ranks=4, depth="deep"),
    ],
)
def test_training_is_as_close_to_fp32_as_stock_on_rounded_operands(ranks, run):
    ranks.run(train_beside_stock, run)


def train_on_vendor_operators(subject, run):
    before = kernel_usage()
    train_beside_stock(subject, run)
    return {use.backend for use in kernel_usage() - before if use.kernel.startswith("fp8_matmul.")}


@contract(BOTH_LAYERS, ranks=2, chip="950", depth="default")
@pytest.mark.parametrize("options", [DELAYED, current("e4m3", "mxfp8")], ids=["delayed", "mxfp8"])
def test_the_950_trains_on_its_own_matmuls(ranks, options):
    run = Run(Layout(ep=2), ONE_LAYER, options | ALL_TO_ALL)
    assert ranks.run(train_on_vendor_operators, run) == 2 * [{"ascend"}]


def train_with_and_without(subject, run, options, config):
    changed = replace(run, options={**run.options, **options}, model=replace(run.model, config=config))
    candidate, baseline = Job(subject, changed), Job(subject, run)
    comparison = Comparison(candidate, baseline, subject)
    for batch in range(2):
        comparison.step(batch)
    assert scaling_states(candidate) == scaling_states(baseline)


FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}
OURS = {"recompute_norm": True, "recompute_activation_function": True, "compress_activation": "0"}
PIPELINED = Run(Layout(pp=2), DENSE, DELAYED, microbatches=3)
ROUTED = Run(Layout(ep=2), MOE, DELAYED | GROUPED)


@contract(BOTH_LAYERS)
@pytest.mark.parametrize(
    ("run", "options", "config"),
    [
        case("full", PIPELINED, {}, FULL, depth="quick"),
        case("mlp", PIPELINED, {}, SELECTIVE | {"recompute_modules": ["mlp", "core_attn"]}),
        case("moe", ROUTED, {}, SELECTIVE | {"recompute_modules": ["moe", "moe_act", "layernorm"], **GROUPED}),
        case("ours", ROUTED, OURS | {"reuse_fp32_param": True}, {}),
        case("ours-in-full", PIPELINED, OURS, FULL, depth="deep"),
    ],
)
def test_recompute_changes_no_bit_and_no_history(ranks, run, options, config):
    ranks.run(train_with_and_without, run, options, config)


def load(job, source, folder):
    """From a distributed checkpoint in `folder`, or without one from `state_dict()`."""
    (model,), (saved,) = job.models, source.models
    if folder is None:
        model.load_state_dict(saved.state_dict())
        return
    job.activate()
    model.load_state_dict(dist_checkpointing.load(sharded_state(model), folder))


def save(job, folder):
    job.activate()
    with versions.saving_in_process():
        dist_checkpointing.save(sharded_state(job.models[0]), folder)


def sharded_state(model):
    return model.sharded_state_dict(
        metadata={"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    )


def resume(subject, run, folder):
    first = Job(subject, run)
    first.train(0)
    states = scaling_states(first)
    assert all(state["grad"]["amaxes"][0] > 0 for state in states.values())
    if folder:
        save(first, folder)
        resharded = Job(subject, replace(run, layout=Layout(tp=2)))
        load(resharded, first, folder)
        assert scaling_states(resharded) == states

    in_16_bits = Job(subject, replace(run, options={"fused_norm_linear": True, **GROUPED}))
    second = Job(subject, run)
    for job in (in_16_bits, second):
        load(job, first, folder)
        assert_identical("loaded weights", job.weights(), first.weights())
    assert_identical("losses", second.forward_backward(1), first.forward_backward(1))
    assert_identical("gradients", second.gradients(), first.gradients())
    assert scaling_states(second) == scaling_states(first)


def resume_from_the_first_replica(subject, run):
    first, second = Job(subject, run), Job(subject, run)
    for batch in range(2):
        first.train(batch)
    saved = {
        name: value.cpu() if torch.is_tensor(value) else value for name, value in first.models[0].state_dict().items()
    }
    second.models[0].load_state_dict(from_every_rank(saved)[0])
    assert scaling_states(second) == scaling_states(first)
    assert_identical("losses", second.forward_backward(2), first.forward_backward(2))
    assert_identical("gradients", second.gradients(), first.gradients())


@contract(BOTH_LAYERS, ranks=2, depth="default")
def test_histories_that_each_replica_keeps_apart_resume_from_one_replicas_file(ranks):
    model = replace(MOE, layers=1, config={"tp_only_amax_red": True})
    ranks.run(resume_from_the_first_replica, Run(model=model, options=DELAYED | GROUPED))


def start_from_16_bits(subject, run, folder):
    stock, job = Job(subject, replace(run, options={}, seed=1)), Job(subject, run)
    fresh = scaling_states(job)
    job.train(0)
    if folder:
        save(stock, folder)
    load(job, stock, folder)
    assert_identical("loaded weights", job.weights(), stock.weights())
    assert scaling_states(job) == fresh


@contract(BOTH_LAYERS, ranks=2, depth="default")
@pytest.mark.parametrize("task", [resume, start_from_16_bits])
@pytest.mark.parametrize("distributed", [False, True], ids=["state_dict", "distributed"])
def test_checkpoints_keep_the_history_and_cross_with_16_bit_ones(ranks, tmp_path, task, distributed):
    ranks.run(task, ROUTED, str(tmp_path) if distributed else None)
