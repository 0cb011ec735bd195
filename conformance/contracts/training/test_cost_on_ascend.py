"""What a whole step with all five features asks of an Ascend chip without Triton, beside stock Megatron's."""

from dataclasses import replace
from pathlib import Path

import pytest

import mindspeed_npu
from conformance import emulator, tolerances
from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.training import Job, Model, Run

FEATURES = ("compression", "master-weights", "experts", "norm-linear", "param-sync")
OPTIONS = {
    **dict.fromkeys(("compress_optimizer", "fused_adamw", "fused_norm_linear", "split_param_sync"), True),
    **dict.fromkeys(("moe_grouped_gemm", "gemm_gradient_accumulation_fusion", "moe_permute_fusion"), True),
    "compress_activation": "0",
}
# The benchmark's model at a quarter of its widths. Its tensors keep their number and their proportions.
# Not so the 950's chains of codec operators: longer activations need more of them, and miss the target.
STOCK = Run(
    model=Model(
        layers=6, hidden=128, heads=8, ffn=64, experts=16, vocabulary=2048, sequence=64, config={"moe_router_topk": 4}
    ),
    microbatches=1,
    microbatch_size=4,
    optimizer_config={"lr": 3e-4, "clip_grad": 1.0},
)
# The vendor's codec takes its statistics in the first steps.
_WARM_STEPS = 3


def cost_of(subject, run, warm_steps):
    job = Job(subject, run)
    for batch in range(warm_steps):
        job.train(batch)
    with emulator.measure() as measured:
        job.train(warm_steps)
    return measured


def check(subject):
    stock, ours = cost_of(subject, STOCK, 1), cost_of(subject, replace(STOCK, options=OPTIONS), _WARM_STEPS)
    assert (ours.ai_cpu, ours.cpu_fallbacks) == ({}, 0)
    assert ours.waits, "the meter missed Megatron's own waits"
    assert not [call for call in ours.waits if f" at {Path(mindspeed_npu.__file__).parent}" in call]
    return stock.launches, ours.launches


def judge(ranks):
    if not ranks.subject.emulated:
        pytest.skip("only the emulator counts launches")
    ((stock, ours),) = ranks.run(check)
    share = tolerances.STEP_LAUNCH_SHARE
    assert_saving(ranks.subject, "master-weights", "a step's launches", baseline=stock, measured=ours, at_most=share)


@contract(FEATURES, ranks=1, chip="a2", depth="default")
def test_a_step_launches_little_and_keeps_off_the_ai_cpu_and_the_host_on_a2(ranks):
    judge(ranks)


@contract(FEATURES, ranks=1, chip="950", depth="default")
def test_a_step_launches_little_and_keeps_off_the_ai_cpu_and_the_host_on_950(ranks):
    judge(ranks)
