"""What a whole step with all five features asks of an Ascend chip without Triton, beside stock Megatron's."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

import mindspeed_npu
from conformance import emulator, tolerances
from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.training import Job, Model, Run
from mindspeed_npu.compression import store
from mindspeed_npu.master_weights import moments

FEATURES = ("compression", "master-weights", "experts", "norm-linear", "param-sync")
OPTIONS = {
    **dict.fromkeys(("compress_optimizer", "fused_adamw", "fused_norm_linear", "split_param_sync"), True),
    **dict.fromkeys(("moe_grouped_gemm", "gemm_gradient_accumulation_fusion", "moe_permute_fusion"), True),
    "compress_activation": "0",
}
# The benchmark's model at a quarter of its widths. Its tensors keep their number and their proportions.
STOCK = Run(
    model=Model(
        layers=6, hidden=128, heads=8, ffn=64, experts=16, vocabulary=2048, sequence=64, config={"moe_router_topk": 4}
    ),
    microbatches=1,
    microbatch_size=4,
    optimizer_config={"lr": 3e-4, "clip_grad": 1.0},
)
# The 950 codes by chains of operators, whose number follows from limits of size. So there the benchmark's weights and
# activations, and those limits, all shrink by one factor. The vendor's codec on the A2 takes nothing so small.
_SHRINK = 64
SHRUNK = replace(STOCK, model=replace(STOCK.model, hidden=64, ffn=32, vocabulary=1024), microbatch_size=6)
_LIMITS = {
    "backends.codec.portable": ("PART",),
    "compression.store": ("PART", "_WORTH_A_CHAIN"),
    "compression.saved": ("_SMALL_VALUES",),
    "master_weights.pieces": ("SMALLEST_PIECE", "LARGEST_PIECE"),
    "master_weights.batches": ("LARGEST_PIECE", "_LARGEST_JOINED"),
}
# The vendor's codec takes its statistics in the first steps.
_WARM_STEPS = 3


@contextmanager
def shrunk_limits():
    modules = {import_module(f"mindspeed_npu.{path}"): names for path, names in _LIMITS.items()}
    with ExitStack() as stack:
        for module, names in modules.items():
            stack.enter_context(mock.patch.multiple(module, **{name: vars(module)[name] // _SHRINK for name in names}))
        # A router keeps its number of experts, so it shrinks less. As at full size, its weight's moments and its
        # scores must stay too small to code.
        stack.enter_context(mock.patch.object(moments, "_NEGLIGIBLE_SHARE", 8 * moments._NEGLIGIBLE_SHARE))
        stack.enter_context(mock.patch.object(store, "_WORTH_A_CHAIN", 2 * store._WORTH_A_CHAIN))
        yield


def cost_of(subject, run, warm_steps):
    job = Job(subject, run)
    for batch in range(warm_steps):
        job.train(batch)
    with emulator.measure() as measured:
        job.train(warm_steps)
    return measured


def check(subject, run=STOCK, warm_steps=_WARM_STEPS):
    stock, ours = cost_of(subject, run, 1), cost_of(subject, replace(run, options=OPTIONS), warm_steps)
    assert (ours.ai_cpu, ours.cpu_fallbacks) == ({}, 0)
    assert ours.waits, "the meter missed Megatron's own waits"
    assert not [call for call in ours.waits if f" at {Path(mindspeed_npu.__file__).parent}" in call]
    return stock.launches, ours.launches


def check_shrunk(subject):
    with shrunk_limits():
        return check(subject, SHRUNK, 1)


def judge(ranks, check):
    if not ranks.subject.emulated:
        pytest.skip("only the emulator counts launches")
    ((stock, ours),) = ranks.run(check)
    share = tolerances.STEP_LAUNCH_SHARE
    assert_saving(ranks.subject, "master-weights", "a step's launches", baseline=stock, measured=ours, at_most=share)


@contract(FEATURES, ranks=1, chip="a2", depth="default")
def test_a_step_launches_little_and_keeps_off_the_ai_cpu_and_the_host_on_a2(ranks):
    judge(ranks, check)


@contract(FEATURES, ranks=1, chip="950", depth="default")
def test_a_step_launches_little_and_keeps_off_the_ai_cpu_and_the_host_on_950(ranks):
    judge(ranks, check_shrunk)
