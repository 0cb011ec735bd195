"""Watching real Megatron: everything is reached, no bit changes, and a diverged replica is named."""

import logging
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import conformance
from conformance.compare import assert_identical
from conformance.live.case import Case
from conformance.live.operators.experts import EXCHANGED
from conformance.live.operators.products import QUANTIZED
from conformance.live.replay import judge_recorded, judge_replayed, operator_of
from conformance.training import Job, Layout, Model, Run
from tests.watch.workload import planted

STEPS = 2
FUSED = {"moe_grouped_gemm": True, "fused_norm_linear": True}
ALL = {**FUSED, "compress_activation": "0", "compress_optimizer": True, "use_fused_rmsnorm": True}
EXPERTS, NORMS = {"grouped_mlp", "grouped_mlp gradients"}, {"norm_linear", "norm_linear gradients"}
SMALL = {"compress", "compress_activations", "norm", "norm gradients"}
MOE = Model(experts=4, dropout=0.1)
SHALLOW = replace(MOE, layers=1)
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
AT_CAPACITY = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
ACCUMULATED = {"gradient_accumulation_fusion": True}


def case(name, size, run, rows, passed_over=(), emulated=False):
    plain = pytest.param(run, rows, set(passed_over), id=name, marks=pytest.mark.ranks(size))
    return [plain, plain._replace(id=f"{name}, emulated", marks=[*plain.marks, pytest.mark.emulator])][: 1 + emulated]


RUNS = [
    *case(
        "TP 2 x DP 2, EP 2, everything overlapped",
        4,
        Run(
            Layout(tp=2, ep=2, expert_tp=1),
            replace(SHALLOW, config=ACCUMULATED),
            {**ALL, "reuse_fp32_param": True, "moe_alltoall_overlap_comm": True}
            | {"gemm_gradient_accumulation_fusion": True},
            overlap=True,
            bucket_size=2000,
        ),
        {*EXPERTS, *NORMS, *SMALL, "split_master", "merge_master", "dense replicas", "expert replicas", "TP replicas"},
    ),
    *case(
        "DP 2, one-pass AdamW",
        2,
        Run(model=MOE, options={**ALL, "fused_adamw": True, "moe_permute_fusion": True}),
        {*EXPERTS, *NORMS, *SMALL, "MasterAdamW", "dense replicas"},
        emulated=True,
    ),
    *case(
        "interleaved pipeline, full recompute",
        2,
        Run(Layout(pp=2, virtual_stages=2), replace(MOE, layers=4, config=RECOMPUTED), FUSED, distributed=False),
        EXPERTS | NORMS,
    ),
    *case(
        "8-bit floats, TP without SP",
        2,
        Run(
            Layout(tp=2, sequence_parallel=False),
            Model(layers=1, norm="LayerNorm", bias=True),
            {"fp8_format": "hybrid", "fused_norm_linear": True},
        ),
        {*NORMS, "TP replicas"},
        [QUANTIZED],
    ),
    *case(
        "8-bit experts", 2, Run(Layout(ep=2), SHALLOW, {**FUSED, "fp8_format": "hybrid"}), EXPERTS | NORMS, [QUANTIZED]
    ),
    *case(
        "fused collectives",
        2,
        Run(Layout(tp=2), replace(SHALLOW, config=AT_CAPACITY), {**FUSED, "use_ascend_mc2": True, "moe_bmm_mc2": True}),
        {*NORMS, "TP replicas"},
        [EXCHANGED],
    ),
]


def watch_and_compare(subject, run, folder):
    def train(job):
        losses = torch.cat([job.train(batch) for batch in range(STEPS)])
        job.finish_gather()
        return {"losses": losses, "weights": job.weights(), "random state": torch.get_rng_state()}

    torch.manual_seed(0)
    expected, python_state = train(Job(subject, run)), random.getstate()
    torch.manual_seed(0)
    job = Job(subject, run)
    with conformance.watch(every=1, folder=folder, record=True, keep=1, model=job.chunks) as watching:
        actual = train(job)
    for name in expected:
        assert_identical(name, actual[name], expected[name])
    assert random.getstate() == python_state
    assert (watching.steps, watching.first_nonfinite) == (STEPS, None)
    assert "not looked at" not in str(watching)
    assert not watching.mismatches, str(watching)
    for saved in map(Case.read, watching.files if dist.get_rank() == 0 else []):
        assert not operator_of(saved).needs or judge_replayed(subject, saved).mismatches == []
    return watching.counts


@pytest.mark.parametrize(("run", "rows", "passed_over"), RUNS)
def test_every_operator_is_reached_and_no_bit_changes(ranks, tmp_path, run, rows, passed_over):
    for counts in ranks.run(watch_and_compare, run, tmp_path):
        assert {row for row, count in counts.items() if count.checks} >= rows
        assert {reason for count in counts.values() for reason in count.passed_over} == passed_over


def overflowing(subject, folder):
    scaling = {"initial_loss_scale": 2.0**40, "hysteresis": 1}
    job = Job(subject, Run(Layout(ep=2), replace(MOE, dtype=torch.float16), FUSED, optimizer_config=scaling))
    with conformance.watch(every=2, folder=folder, model=job.chunks) as watching:
        for batch in range(4):
            job.forward_backward(batch)
            assert not job.step()[0]
    assert (watching.mismatches, watching.first_nonfinite) == (0, None)
    assert "skipped: 4; the last overflow" in str(watching)
    return watching.steps, watching.counts["dense replicas"].checks


@pytest.mark.ranks(2)
def test_skipped_fp16_steps_count_and_raise_no_alarm(ranks, tmp_path):
    assert ranks.run(overflowing, tmp_path) == [(4, 2)] * 2


def logged(job, folder, sabotage):
    """Trains a sound step and a sabotaged one, and returns this rank's log and files."""
    with (
        mock.patch.object(logging.getLogger("conformance.watch"), "handle") as handle,
        conformance.watch(every=1, folder=folder) as watching,
    ):
        job.train(0)
        assert not watching.mismatches
        with sabotage():
            job.train(1)
    return [call.args[0].getMessage() for call in handle.call_args_list], watching.files


def diverge(subject, folder, names):
    job = Job(subject, Run(Layout(tp=2, ep=2, expert_tp=1), replace(MOE, layers=1), FUSED))

    def flip_a_bit_on_rank_3():
        for name in names if dist.get_rank() == 3 else []:
            job.models[0].get_parameter(name).data.view(torch.int16).view(-1)[5] ^= 1
        return torch.enable_grad()

    return logged(job, folder, flip_a_bit_on_rank_3)


@pytest.mark.ranks(4)
def test_a_diverged_replica_is_named_in_its_own_group_alone(ranks, tmp_path):
    norm, expert = (f"decoder.layers.0.{name}" for name in ("pre_mlp_layernorm.weight", "mlp.experts.weight1"))
    results = ranks.run(diverge, tmp_path, [norm, expert])
    heads = [{text.partition(", on ")[0].partition("MISMATCH in ")[2] for text in log} for log, _ in results]
    pair = [f"dense replicas at rank {{0}}, step 2, {norm}", f"expert replicas at rank {{0}}, step 2, {expert}"]
    across_tp = f"TP replicas at rank {{0}}, step 2, {norm}"
    expected = [[], pair, [across_tp], [*pair, across_tp]]
    assert heads == [{head.format(rank) for head in own} for rank, own in enumerate(expected)]
    assert "against those of rank 3" in results[1][0][0]
    assert judge_recorded(Case.read(results[1][1][0])).mismatches


def with_wrong_kernel(subject, folder):
    options = {**FUSED, "gemm_gradient_accumulation_fusion": True, "fused_adamw": True}
    job = Job(subject, Run(Layout(pp=2), replace(MOE, config=ACCUMULATED), options))
    kernel, damage = [
        ("masters.adamw", lambda _, weight, low, *rest: low.add_(0x400)),
        ("experts.accumulate_wgrad", lambda _, x, grad, groups, main_grad: main_grad.mul_(1.01)),
    ][dist.get_rank()]
    return logged(job, folder, lambda: planted(kernel, damage))[0]


@pytest.mark.ranks(2)
def test_a_wrong_kernel_is_named_by_its_place_in_the_whole_model(ranks, tmp_path):
    (first,), (second,) = ranks.run(with_wrong_kernel, tmp_path)
    assert "MasterAdamW at rank 0, step 2, GPTModel." in first
    assert "grouped_mlp gradients at rank 1, step 2, GPTModel.decoder.layers.0[layer 2].mlp.experts, on" in second
