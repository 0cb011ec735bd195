"""Checkpoints cross between stock Megatron and the features, and between layouts, without losing a bit."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights import checkpoints
from conformance.contracts.master_weights.bench import COMPRESS, NO_GLOO, REUSE, Bench, Param, Setup, assert_same_state
from conformance.contracts.master_weights.checkpoints import FILES, SHARDED
from conformance.meters import Collectives
from conformance.training import Job, Layout, Model, Run, versions

FEATURES = ("master-weights", "compression")
BOTH = {**REUSE, **COMPRESS}
CHUNKS = (
    (Param(1500), Param(777, "expert"), Param(50, "frozen"), Param(2100), Param(700, "fp32")),
    (Param(1300, "expert"), Param(901)),
)
WORKING_FORMS = [form for form in (FILES, *SHARDED) if form != "dp_reshardable" or versions.SAVES_BY_BUCKET]
IN_DEFAULT_RUN, IN_DEEP_RUN = pytest.mark.depth("default"), pytest.mark.depth("deep")


def cross(subject, setup, form, folder):
    ours, stock = Bench(subject, setup).train(0, 1), Bench(subject, setup.stock()).train(0, 1)
    checkpoints.save(ours, folder / "ours", form)
    checkpoints.save(stock, folder / "stock", form)
    expected = stock.train(2).snapshot()
    assert_same_state("after saving", ours.train(2).snapshot(), expected)

    fresh_stock, fresh_ours = (Bench(subject, replace(kind, seed=1)) for kind in (setup.stock(), setup))
    checkpoints.load(fresh_stock, folder / "ours", form)
    checkpoints.load(fresh_ours, folder / "stock", form)
    checkpoints.load(ours, folder / "ours", form, model_first=False)
    for what, bench in {"stock from ours": fresh_stock, "ours from stock": fresh_ours, "ours, rewound": ours}.items():
        assert_same_state(what, bench.train(2).snapshot(), expected)


@contract(FEATURES, ranks=2)
@pytest.mark.parametrize(
    ("setup", "form"),
    [
        pytest.param(Setup(CHUNKS, BOTH, bucket_size=1000, overlap_gather=True), FILES, id="gathered"),
        pytest.param(Setup(CHUNKS, {**REUSE, **NO_GLOO}, bucket_size=1000), FILES, id="no_gloo", marks=IN_DEFAULT_RUN),
        pytest.param(Setup(CHUNKS, NO_GLOO), FILES, id="no_gloo_alone", marks=IN_DEEP_RUN),
        pytest.param(Setup(CHUNKS, BOTH, distributed=False), FILES, id="replicated", marks=IN_DEFAULT_RUN),
        pytest.param(Setup(CHUNKS, REUSE, False, "sgd"), FILES, id="sgd", marks=IN_DEFAULT_RUN),
    ],
)
def test_files_cross_both_ways(ranks, setup, form, tmp_path):
    ranks.run(cross, setup, form, tmp_path)


@contract(FEATURES, ranks=1, depth="default")
def test_files_cross_both_ways_without_data_parallelism(ranks, tmp_path):
    ranks.run(cross, Setup(CHUNKS, BOTH, bucket_size=1000), FILES, tmp_path)


@contract(FEATURES, ranks=2, depth="default")
@pytest.mark.parametrize(
    ("setup", "form"),
    [
        *(pytest.param(Setup(CHUNKS, {**BOTH, **NO_GLOO}, bucket_size=1000), form, id=form) for form in SHARDED[:2]),
        pytest.param(Setup(CHUNKS, BOTH), SHARDED[2], id=SHARDED[2], marks=IN_DEEP_RUN),
        # Megatron cannot shard this optimizer's state if it has fp32 parameters too.
        pytest.param(Setup(CHUNKS[1:], BOTH, distributed=False), SHARDED[1], id="replicated"),
    ],
)
def test_distributed_checkpoints_cross_both_ways(ranks, setup, form, tmp_path):
    ranks.run(cross, setup, form, tmp_path)


def reshard(subject, run, layout, folder, form="fully_reshardable"):
    def whole(job):
        return [job.weights(), *(job.optimizer_state(name) for name in ("param", "exp_avg", "exp_avg_sq"))]

    job = Job(subject, run)
    job.train(0)
    checkpoints.save(job, folder, form)
    expected = whole(job)
    resumed = [Job(subject, replace(run, layout=layout, options=options, seed=1)) for options in (run.options, {})]
    for job in resumed:
        job.activate()
        checkpoints.load(job, folder, form)
        for actual, saved in zip(whole(job), expected, strict=True):
            assert_identical(f"state loaded by {job.run}", actual, saved)
        job.train(1)
    for ours, stock in zip(*map(whole, resumed), strict=True):
        assert_identical("state a step later", ours, stock)


@contract(FEATURES, ranks=2, depth="default")
@pytest.mark.parametrize(
    ("saved", "loaded"), [(Layout(), Layout(tp=2)), (Layout(pp=2), Layout())], ids=["dp_to_tp", "pp_to_dp"]
)
def test_a_checkpoint_loads_at_another_layout(ranks, saved, loaded, tmp_path):
    ranks.run(reshard, Run(saved, Model(), BOTH), loaded, tmp_path)


@contract(FEATURES, ranks=4, depth="default")
def test_gathered_files_resume_with_experts_on_several_ranks(ranks, tmp_path):
    ranks.run(reshard, Run(Layout(ep=2), Model(experts=4), BOTH), Layout(ep=2), tmp_path, FILES)


def gathered_state(bench):
    return [member.get_parameter_state_dp_zero() for member in bench.members]


def load_and_gather_again(subject, setup, form, folder):
    bench = Bench(subject, setup)
    checkpoints.load(bench, folder, form)
    return gathered_state(bench)


def train_and_save(subject, setup, folder):
    bench = Bench(subject, setup).train(0)
    for form in WORKING_FORMS:
        checkpoints.save(bench, folder / form, form)
    return gathered_state(bench)


@contract(FEATURES, ranks=3, depth="deep")
def test_every_format_loads_at_another_data_parallel_size(ranks, tmp_path):
    setup = Setup(CHUNKS, {**BOTH, **NO_GLOO}, bucket_size=1000)
    saved = ranks.run(train_and_save, setup, tmp_path)[0]
    for form in WORKING_FORMS:
        loaded = replace(ranks, size=2).run(load_and_gather_again, replace(setup, seed=1), form, tmp_path / form)[0]
        for actual, expected in zip(tree_leaves(loaded), tree_leaves(saved), strict=True):
            assert_identical(f"state loaded from {form}", torch.as_tensor(actual), torch.as_tensor(expected))


def load_old_format(subject, setup):
    source, bench = Bench(subject, setup).train(0), Bench(subject, replace(setup, seed=1))
    (state,), old = gathered_state(source), None
    if torch.distributed.get_rank() == 0:
        (tensors,) = state[0].values()
        old = {0: {torch.float32: {key: list(tensors[key].split(999)) for key in ("param", "exp_avg", "exp_avg_sq")}}}
    bench.optimizer.load_state_dict(source.optimizer.state_dict())
    bench.members[0].load_parameter_state_from_dp_zero(old, update_legacy_format=True)
    # The model was not loaded: every replica has its weights from the masters.
    assert_same_state("from the old format", bench.snapshot(), source.snapshot())


@contract(FEATURES, ranks=2)
def test_the_legacy_format_loads_on_request(ranks):
    ranks.run(load_old_format, Setup(((Param(1500), Param(2100)),), BOTH, bucket_size=1000))


def load_into_other_buckets(subject):
    params = (Param(100), Param(64), Param(164), Param(100))
    source, bench = (Bench(subject, Setup((params,), bucket_size=size, seed=size)) for size in (100, 290))
    (saved,) = gathered_state(source.train(0))
    bench.optimizer.load_state_dict(source.optimizer.state_dict())
    bench.members[0].load_parameter_state_from_dp_zero(saved)
    for theirs, ours in zip(source.params, bench.params, strict=True):
        states = [
            each.members[0]._get_main_param_and_optimizer_states(p) for each, p in ((bench, ours), (source, theirs))
        ]
        assert_same_state("in other buckets", *states)


@contract(FEATURES, ranks=1)
def test_a_gathered_state_loads_into_other_buckets(ranks):
    ranks.run(load_into_other_buckets)


def largest_transfers(subject, setup):
    (member,) = Bench(subject, setup).train(0).members
    assert member.data_parallel_group_gloo is None
    with Collectives() as collectives:
        member.load_parameter_state_from_dp_zero(member.get_parameter_state_dp_zero())
    return {call.name: call.nbytes for call in sorted(collectives.calls, key=lambda call: call.nbytes)}


@contract(FEATURES, ranks=2)
def test_without_gloo_checkpoints_travel_in_slices(ranks):
    slice_bytes = NO_GLOO["hccl_slice_size"] * torch.float32.itemsize
    for largest in ranks.run(largest_transfers, Setup(((Param(9000),),), NO_GLOO)):
        assert largest["_allgather_base_"] == ranks.size * slice_bytes
        assert largest["scatter_"] == slice_bytes
