"""With all five features on, a run that is saved and loaded goes on bit for bit, in each form of checkpoint."""

from dataclasses import replace

import pytest

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights import checkpoints
from conformance.contracts.master_weights.checkpoints import FILES
from conformance.contracts.training.features import ALL, OPTIONS
from conformance.training import Job, Layout, Model, Run

# The data-parallel shards of these odd sizes start and end inside the rows of an expert.
MOE = Run(Layout(), Model(layers=1, experts=4, hidden=24, ffn=22), ALL, microbatches=1)
IN_DEFAULT_RUN, IN_DEEP_RUN = pytest.mark.depth("default"), pytest.mark.depth("deep")


def state_of(job):
    job.finish_gather()
    return {
        "weights": job.weights(),
        **{name: job.optimizer_state(name) for name in ("param", "exp_avg", "exp_avg_sq")},
    }


def assert_same_state(when, job, expected):
    for name, values in state_of(job).items():
        assert_identical(f"{name} {when}", values, expected[name])


def resume(subject, run, layout, form, folder):
    first = Job(subject, run)
    first.train(0)
    checkpoints.save(first, folder, form)
    second = Job(subject, replace(run, layout=layout, seed=1))
    checkpoints.load(second, folder, form)
    assert_same_state("as loaded", second, state_of(first))
    if layout == run.layout:
        # For the same batches.
        second.run = run
        for job in (first, second):
            job.train(1)
        assert_same_state("a step later", second, state_of(first))


@contract(tuple(OPTIONS), ranks=2)
@pytest.mark.parametrize(
    ("layout", "form"),
    [
        pytest.param(Layout(ep=2), FILES, id="gathered"),
        pytest.param(Layout(), "fully_reshardable", id="by-name", marks=IN_DEFAULT_RUN),
        pytest.param(Layout(ep=2), "dp_reshardable", id="by-bucket", marks=IN_DEFAULT_RUN),
        pytest.param(Layout(tp=2), "dp_zero_gather_scatter", id="gather-scatter", marks=IN_DEEP_RUN),
    ],
)
def test_all_features_resume_bit_for_bit(ranks, layout, form, tmp_path):
    ranks.run(resume, replace(MOE, layout=layout), layout, form, tmp_path)


@contract(tuple(OPTIONS), ranks=2, depth="default")
@pytest.mark.parametrize(
    "model", [{}, pytest.param({"activation": "gelu", "ffn": 24}, marks=IN_DEEP_RUN)], ids=["gated", "square"]
)
def test_all_features_resume_with_the_experts_sliced_over_tp(ranks, model, tmp_path):
    run = replace(MOE, model=replace(MOE.model, **model))
    ranks.run(resume, run, Layout(tp=2), "fully_reshardable", tmp_path)
