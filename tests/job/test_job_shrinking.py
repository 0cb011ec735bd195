"""Impossible jobs are refused by their flags; possible ones shrink to jobs that are possible too, and alike."""

import math
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.job.errors import JobError
from conformance.job.features import SAVERS, estimate
from conformance.job.flags import Flags
from conformance.job.layouts import axes_of
from conformance.job.plan import make_plan, read_job
from conformance.job.rules import problems_of

TP, PP, EP = (f"--{axis}-model-parallel-size" for axis in ("tensor", "pipeline", "expert"))
BASE = "--num-layers 24 --hidden-size 1536 --num-attention-heads 24 --bf16 --disable-bias-linear --sequence-parallel"


def read(text, world_size=96):
    return read_job(f"{BASE} {text}".split(), world_size, {})[0]


@pytest.mark.parametrize(
    ("text", "also_named"),
    [
        (f"--num-experts 6 {EP} 4", ""),
        (f"{EP} 4", "--num-experts"),
        (f"{PP} 5", "--world-size --num-layers"),
        (f"{TP} 16", "--num-attention-heads"),
        (f"{TP} 4 --context-parallel-size 16", "--world-size"),
        (f"{TP} 4 --num-query-groups 6", ""),
        (f"{PP} 4 --num-layers-per-virtual-pipeline-stage 4", "--num-layers"),
        (f"{TP} 4 --seq-length 1022", ""),
        ("--micro-batch-size 2 --global-batch-size 96", ""),
        ("--num-experts 4 --moe-router-topk 6", ""),
        ("--compress-activation 20-25", "--num-layers"),
        ("--compress-activation 5-3", ""),
        ("--fp16", "--bf16"),
        ("--moe-tp-extend-ep", "--moe-grouped-gemm"),
        ("--overlap-param-gather", "--use-distributed-optimizer --overlap-grad-reduce"),
        ("--use-ascend-mc2", TP),
        ("--recompute-granularity full", "--recompute-method --recompute-num-layers"),
    ],
)
def test_an_impossible_job_is_refused_naming_its_flags(text, also_named):
    with pytest.raises(JobError) as refusal:
        read(text + " --group-query-attention" * ("groups" in text))
    for flag in (word for word in f"{text} {also_named}".split() if word.startswith("--")):
        assert flag in str(refusal.value)


def test_uneven_stages_lift_the_rule_for_layers():
    assert read(f"--num-layers 22 {PP} 4 --decoder-first-pipeline-num-layers 4").layers == 22


@st.composite
def jobs(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    tp, pp, cp, chunk = pick(1, 2, 3, 8), pick(1, 2, 3, 8), pick(1, 1, 2), pick(1, 2, 6)
    stages, ep, expert_tp = pick(1, 3) if pp > 1 else 1, pick(0, 1, 2, 3, 16), pick(tp, 1, 2)
    layers, groups = pp * stages * chunk, pick(1, tp, 4 * tp, 8 * tp)
    first = draw(st.integers(1, layers))
    text = (
        f"{TP} {tp} {PP} {pp} --context-parallel-size {cp} --num-virtual-stages-per-pipeline-rank {stages} "
        f"--num-layers {layers} --num-attention-heads {8 * tp} --group-query-attention --num-query-groups {groups} "
        f"--compress-activation {first}-{draw(st.integers(first, layers))} --seq-length 4608 --ffn-hidden-size 4608 "
        f"--recompute-norm --recompute-norm-num-layers {draw(st.integers(0, chunk))} --reuse-fp32-param "
        + pick("", "--enable-recompute-layers-per-pp-rank ")
        + pick("", "--recompute-granularity full --recompute-method block --recompute-num-layers 1 ")
        + "--use-ascend-mc2 " * (tp > 1)
        + f"--attention-dropout 0 --context-parallel-algo {pick('megatron_cp_algo', 'ulysses_cp_algo')} "
        + pick("", "--noop-layers 0 ", f"--noop-layers 0,{layers - 1} ", "--noop-layers 1 ") * (layers > 2)
    )
    if pp > 1 and stages == 1 and chunk > 1:
        sizes = ",".join(map(str, [chunk - 1, *[chunk] * (pp - 2), chunk + 1]))
        text += pick("", f"--num-layer-list {sizes} ", f"--decoder-first-pipeline-num-layers {chunk + pp - 1} ")
    if ep:
        text += (
            f"{EP} {ep} --expert-tensor-parallel-size {expert_tp} --num-experts {ep * expert_tp * pick(2, 8)} "
            f"--first-k-dense-replace {pick(0, layers // 2)} --moe-grouped-gemm --moe-token-dispatcher-type alltoall "
            + pick("", "--moe-tp-extend-ep ")
            + "--moe-alltoall-overlap-comm " * (ep > 1)
        )
    return read(text, pp * math.lcm(tp * cp, ep * expert_tp or 1) * pick(1, 2, 5))


def kinds(job):
    by_layer = enumerate(zip(job.moe_layers, job.compressed_layers, strict=True))
    return {kind for layer, kind in by_layer if layer not in job.options.noops()}


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(jobs())
def test_small_jobs_are_possible_and_keep_what_matters(job):
    plan = make_plan(job, 8)
    for small in (*plan.small_jobs, plan.measured, plan.single_rank):
        assert not problems_of(small, Flags())
        assert small.world_size <= 8
        assert small.layers <= 32
        assert kinds(small) == kinds(job)
        assert (small.query_groups < small.heads) == (job.query_groups < job.heads)
        assert (small.virtual_stages > 1) == (job.virtual_stages > 1 and small.pp > 1)
        assert (small.top_k < small.experts) >= (job.top_k < job.experts)
        assert (0 in small.options.noops(), bool(small.options.noops())) == (
            0 in job.options.noops(),
            bool(job.options.noops()),
        )
        assert bool(small.options.num_layer_list) == bool(job.options.num_layer_list and small.pp > 1)
        counts = [each.options.recompute_norm_num_layers for each in (job, small)]
        assert (counts[1] > 0) <= (counts[0] > 0)
    for pair in combinations(axes_of(job), 2):
        assert any(set(pair) <= axes_of(small).keys() for small in plan.small_jobs)
    assert not plan.left_out
    assert len(plan.small_jobs) <= 5
    lost = job.options.given().keys() - {name for small in plan.small_jobs for name in small.options.given()}
    assert lost == (set() if any(compressed for _, compressed in kinds(job)) else {"compress_activation"})


def test_a_job_that_fits_keeps_its_layout():
    (small,) = make_plan(read(f"{TP} 2 {PP} 3", 6), 8).small_jobs
    assert (small.tp, small.pp, small.world_size) == (2, 3, 6)


def test_stretches_of_recompute_stay_apart():
    text = f"{PP} 2 --recompute-granularity full --recompute-method block --recompute-num-layers 4"
    job = read(f"{text} --recompute-activation-function --recompute-activation-function-num-layers 5")
    (small,) = make_plan(job, 8).small_jobs
    assert small.config["recompute_num_layers"] == small.options.recompute_activation_function_num_layers == 1
    assert small.chunk_layers == 3


def test_pairs_that_do_not_fit_are_named():
    (left_out,) = make_plan(read(f"{TP} 2 {PP} 2 --recompute-norm", 4), 2).left_out
    assert "PP x TP" in left_out


def test_an_estimate_for_masters_follows_the_parameters_of_a_rank():
    (masters,) = (saver for saver in SAVERS if saver.feature == "master-weights")
    job = read(f"{TP} 4 {PP} 2 --use-distributed-optimizer --reuse-fp32-param --vocab-size 32000")
    small = make_plan(job, 8).measured
    parameters = 24 * 12 * 1536**2 + 2 * 32000 * 1536
    assert estimate(masters, 2 * masters.scale(small), small, job) == 2 * parameters // 96
