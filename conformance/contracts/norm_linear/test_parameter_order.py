"""Optimizer checkpoints across the flags that reorder parameters: each loads right, or is refused on every rank."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights import checkpoints
from conformance.contracts.master_weights.checkpoints import FILES
from conformance.contracts.norm_linear.cases import FEATURE
from conformance.training import Job, Layout, Model, Run
from mindspeed_npu.megatron.optimizer import intake, parameter_order

FUSED, GROUPED, REUSE = {"fused_norm_linear": True}, {"moe_grouped_gemm": True}, {"reuse_fp32_param": True}
# The bias of `linear_proj` has the norm's shape, so not even the shapes tell the two orders apart.
DENSE = Run(model=Model(layers=1, norm="LayerNorm", bias=True), microbatches=1)
BUCKETS = replace(DENSE, overlap=True, bucket_size=3000)
REPLICATED = replace(DENSE, distributed=False)
FP32 = replace(REPLICATED, model=replace(DENSE.model, dtype=torch.float32))
MOE = Run(Layout(ep=2), Model(layers=1, experts=4), microbatches=1)


def case(name, *values, depth="default"):
    return pytest.param(*values, id=name, marks=pytest.mark.depth(depth))


def checkpoint(source, job, folder, form, marked=True):
    """Saves `source`, and returns the calls that load its optimizer's state into `job`."""
    folder.mkdir(exist_ok=True)
    gathered = folder / f"{torch.distributed.get_rank()}.pt"
    source.activate()
    with nullcontext() if marked else mock.patch.object(parameter_order, "mark_of", return_value={}):
        if form == FILES:
            saved = copy.deepcopy(source.optimizer.state_dict())
            if source.run.distributed:
                source.optimizer.save_parameter_state(gathered)
        else:
            checkpoints.save(source, folder, form)
    job.activate()
    if form != FILES:
        saved = checkpoints.read(job, folder, form)["optimizer"]
    calls = [partial(job.optimizer.load_state_dict, saved)]
    if form == FILES and job.run.distributed:
        calls.append(partial(job.optimizer.load_parameter_state, gathered))
    return calls


def trained(subject, run, options):
    job = Job(subject, replace(run, options=options))
    job.train(0)
    job.finish_gather()
    return job


def state_of(job):
    return torch.cat([job.optimizer_state(name) for name in ("param", "exp_avg", "exp_avg_sq")])


def refuses(subject, run, flag, both, form, folder):
    for name, saving, loading in (("on", both, both | flag), ("off", both | flag, both)):
        source, job = trained(subject, run, saving), Job(subject, replace(run, options=loading))
        job.train(1)
        # Weights are stored by name, so they load either way.
        job.parameter_map.fill(job.weight_parts(), source.weights())
        before = state_of(job)
        *_, load = checkpoint(source, job, folder / name, form)
        if name == "on" and form in (FILES, "dp_zero_gather_scatter") and run.model.dtype != torch.float32:
            load()
            assert_identical("stock's state, put in our order", state_of(job), state_of(source))
            continue
        with pytest.raises(ValueError, match=next(iter(flag)).replace("_", "-")):
            load()
        assert_identical("the state after a refused load", state_of(job), before)


@contract(FEATURE, ranks=2)
@pytest.mark.parametrize(
    ("run", "flag", "both", "form"),
    [
        case("gathered", DENSE, FUSED, {}, FILES),
        case("gathered-reuse", DENSE, FUSED, REUSE, FILES),
        case("gathered-experts", MOE, GROUPED, {}, FILES),
        case("dp-reshardable", DENSE, FUSED, {}, "dp_reshardable"),
        case("replicated", REPLICATED, FUSED, {}, FILES),
        case("replicated-reuse", REPLICATED, FUSED, REUSE, FILES),
        case("fp32", FP32, FUSED, {}, FILES, depth="deep"),
        case("dp-reshardable-experts", MOE, GROUPED, {}, "dp_reshardable", depth="deep"),
        case("dp-reshardable-reuse", MOE, GROUPED, REUSE, "dp_reshardable", depth="deep"),
        case("gather-scatter-experts", MOE, GROUPED, {}, "dp_zero_gather_scatter", depth="deep"),
        case("gather-scatter-reuse", DENSE, FUSED, REUSE, "dp_zero_gather_scatter", depth="deep"),
    ],
)
def test_state_in_another_order_is_reordered_or_refused(ranks, tmp_path, run, flag, both, form):
    ranks.run(refuses, run, flag, both, form, tmp_path)


def load_in_stock(subject, run, form, folder):
    source, job = trained(subject, run, FUSED), trained(subject, run, {})
    # Each of our wrappers of a loader begins there.
    unguarded = dict.fromkeys(("own_state_dict", "own_gathered"), lambda _, saved, *__: saved)
    before = state_of(job)
    with mock.patch.multiple(intake, **unguarded):
        for load in checkpoint(source, job, folder, form):
            with pytest.raises((KeyError, AssertionError), match=r"param_groups|fused-norm-linear"):
                load()
            assert_identical("the state after a refused load", state_of(job), before)


@contract(FEATURE, ranks=1)
@pytest.mark.parametrize(
    ("run", "form"),
    [
        case("gathered", DENSE, FILES),
        case("dp-reshardable", DENSE, "dp_reshardable"),
        case("replicated", REPLICATED, FILES),
        case("fp32", FP32, FILES, depth="deep"),
        case("gather-scatter", DENSE, "dp_zero_gather_scatter", depth="deep"),
    ],
)
def test_megatrons_own_loaders_refuse_our_order(ranks, tmp_path, run, form):
    ranks.run(load_in_stock, run, form, tmp_path)


def loads(subject, run, saving, loading, marked, form, folder):
    source, job = trained(subject, run, saving), Job(subject, replace(run, options=loading))
    if not marked:
        job.parameter_map.fill(job.weight_parts(), source.weights())
    for load in checkpoint(source, job, folder, form, marked):
        load()
    assert_identical("the loaded state", state_of(job), state_of(source))


@contract(FEATURE, ranks=2)
@pytest.mark.parametrize(
    ("run", "saving", "loading", "marked", "form"),
    [
        case("unmarked", BUCKETS, FUSED, FUSED, False, FILES),
        case("unmarked-dp-reshardable", MOE, GROUPED, GROUPED, False, "dp_reshardable", depth="deep"),
        case("by-name-replicated", FP32, {}, FUSED, True, "fully_reshardable"),
        case("marked", MOE, FUSED | GROUPED, FUSED | GROUPED, True, FILES, depth="deep"),
        case("marked-dp-reshardable", MOE, GROUPED, GROUPED, True, "dp_reshardable", depth="deep"),
        case("unmarked-experts", MOE, GROUPED, GROUPED, False, FILES, depth="deep"),
        case("unmarked-gather-scatter", MOE, GROUPED, GROUPED, False, "dp_zero_gather_scatter", depth="deep"),
        case("unmarked-reuse", BUCKETS, FUSED, FUSED | REUSE, False, FILES, depth="deep"),
        case("unmarked-replicated", REPLICATED, FUSED, FUSED | REUSE, False, FILES, depth="deep"),
        case("by-name-on", MOE, {}, FUSED | GROUPED, True, "fully_reshardable", depth="deep"),
        case("by-name-off", MOE, FUSED | GROUPED, {}, True, "fully_reshardable", depth="deep"),
        case("by-name-replicated-off", REPLICATED, FUSED, {}, True, "fully_reshardable", depth="deep"),
    ],
)
def test_state_in_the_same_order_or_by_name_loads(ranks, tmp_path, run, saving, loading, marked, form):
    """Without a mark, it is what TransformerEngine's and MindSpeed's layers would have saved."""
    ranks.run(loads, run, saving, loading, marked, form, tmp_path)
