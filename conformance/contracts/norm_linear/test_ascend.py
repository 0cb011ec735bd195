"""On an NPU the vendor's operators do the work wherever their limits allow, and the host never waits."""

from dataclasses import replace

import pytest
import torch

from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, Case, with_each_norm
from conformance.contracts.norm_linear.layers import building, layer_for
from conformance.contracts.norm_linear.parallel import Sharded
from conformance.emulator import active_chip, measure
from conformance.training import Layout, Model
from mindspeed_npu.backends import kernel_usage
from mindspeed_npu.layernorm_linear.row import row_linear
from mindspeed_npu.megatron.layernorm_linear import FusedRMSNorm
from mindspeed_npu.megatron.layernorm_linear.row import OverlappedRowParallelLinear

RMS, LAYER = with_each_norm(Case(leading=(4, 2), width=256, out=256))
OPERATORS = {
    "rms": ("npu_rms_norm", "npu_rms_norm_backward"),
    "layer": ("native_layer_norm", "native_layer_norm_backward"),
}


def observe(operator, upstream):
    """Runs forward and backward. Returns how often each operator ran, and why any portable kernel did."""
    before = kernel_usage()
    with measure() as measured:
        operator().backward(upstream)
    assert (measured.host_syncs, measured.cpu_fallbacks) == (0, 0)
    reasons = {use.reason for use in kernel_usage() - before if use.backend != "ascend"}
    return {name.rpartition("::")[2]: count for name, count in measured.operators.items()}, reasons


def observe_function(subject, case):
    inputs = {name: t if t is None else subject.place(t).requires_grad_() for name, t in case.inputs().items()}
    return observe(lambda: case.operator(subject.impl)(**inputs), subject.place(case.upstream()))


@contract(FEATURE, "norm_linear", ours=True, devices=("emulated",))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", [RMS, LAYER], ids=OPERATORS)
def test_each_norm_is_one_operator_each_way(subject, case, dtype):
    forward, backward = OPERATORS[case.norm]
    for changes in ({}, {"zero_centered_gamma": True, "recompute": True}):
        operators, reasons = observe_function(subject, replace(case, dtype=dtype, **changes))
        assert (operators[forward], operators[backward]) == (2 if changes else 1, 1)
        assert not reasons


@contract(FEATURE, "norm_linear", ours=True, devices=("emulated",))
@pytest.mark.parametrize(
    ("case", "reason"), [(replace(RMS, absent=()), "has no bias"), (replace(RMS, leading=(0,)), "no rows")]
)
def test_outside_the_limits_the_portable_kernel_runs_and_says_why(subject, case, reason):
    operators, reasons = observe_function(subject, case)
    assert not set(operators) & set(OPERATORS["rms"])
    assert reasons
    assert all(reason in given for given in reasons)


def observe_lone_norm(subject):
    with building(subject) as config:
        norm = FusedRMSNorm(config, 8).to(subject.device)
    x = subject.place(Case().inputs()["x"])
    return observe(lambda: norm(x), x)


@contract(FEATURE, ranks=1, devices=("emulated",))
def test_the_lone_rms_norm_is_the_vendors(ranks):
    ((operators, _),) = ranks.run(observe_lone_norm)
    assert [operators[name] for name in OPERATORS["rms"]] == [1, 1]


def observe_column(subject, share):
    options, config = {"use_ascend_mc2": True}, {"gradient_accumulation_fusion": True}
    layer, x, upstream = layer_for(subject, Sharded(share, True), options, config)
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    return observe(lambda: layer(x)[0], upstream)


def observe_row(subject):
    with building(subject, Layout(tp=2), Model()) as config:
        keywords = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}
        layer = OverlappedRowParallelLinear(512, 256, config=config, init_method=config.init_method, **keywords)
    x = subject.place(RMS.inputs()["x"]).requires_grad_()
    return observe(lambda: layer(x)[0], subject.place(RMS.upstream()[:2]))


GATHER, SCATTER, ACCUMULATE = "npu_all_gather_base_mm", "npu_mm_reduce_scatter_base", "npu_grouped_matmul_add_"


@contract(FEATURE, ranks=2, devices=("emulated",))
@pytest.mark.parametrize(
    ("task", "expected", "reason"),
    [
        pytest.param((observe_column, RMS), {GATHER, ACCUMULATE}, None, id="column"),
        pytest.param((observe_column, replace(RMS, frozen=("weight",))), {GATHER, SCATTER}, None, id="frozen"),
        pytest.param((observe_row,), {GATHER, SCATTER}, None, id="row"),
        pytest.param((observe_column, replace(RMS, width=255)), {ACCUMULATE}, "contracted axis", id="narrow"),
        pytest.param((observe_column, replace(RMS, dtype=torch.float32)), set(), "float32", id="fp32"),
    ],
)
def test_collectives_and_accumulation_are_fused_within_the_limits(ranks, task, expected, reason):
    for operators, reasons in ranks.run(*task):
        assert set(operators) & {GATHER, SCATTER, ACCUMULATE} == expected
        assert bool(reasons) == bool(reason)
        assert all(reason in given for given in reasons)


def fuse_over_two_groups(subject):
    observe_row(subject)
    second = torch.distributed.new_group()
    x, weight = (subject.place(RMS.inputs()[name]).requires_grad_() for name in ("x", "weight"))
    try:
        return observe(lambda: row_linear(x, weight, second, False), subject.place(RMS.upstream()[:2]))
    finally:
        torch.distributed.destroy_process_group(second)


@contract(FEATURE, ranks=2, devices=("emulated",), depth="default")
def test_on_a2_a_second_group_gets_the_ring(ranks):
    for operators, reasons in ranks.run(fuse_over_two_groups):
        assert (SCATTER in operators) == (active_chip() != "a2")
        assert all("one process group" in reason for reason in reasons)
