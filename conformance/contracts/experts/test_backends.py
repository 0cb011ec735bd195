"""Equal results cannot show that a fast kernel stayed off. These contracts ask which kernels and operators ran."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import mindspeed_ref
from conformance import emulator
from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.contracts.experts.cases import ACTIVATIONS, Call, Routing
from conformance.contracts.experts.tracing import kernels_of
from mindspeed_npu.backends import KernelUse
from mindspeed_npu.backends.triton_switch import uses_triton

MANY = Call(Routing(32, 3, ((1, 0), (7, 40))))


def step_of(subject, package, case):
    """Forward and backward, with everything already on the device."""
    inputs = {name: subject.place(tensor).requires_grad_() for name, tensor in case.inputs().items()}
    counts, upstream = subject.place(case.counts()) if case.counts_on_device else None, subject.place(case.upstream())
    return lambda: case.bind(package, counts)(**inputs).backward(upstream)


@contract("experts", devices=["cpu", "npu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_devices_own_kernels_run(subject, dtype):
    used, _ = kernels_of(step_of(subject, subject.impl, replace(MANY, dtype=dtype, recompute=True)))
    backend = "cpu" if subject.device.type == "cpu" else "ascend"
    fused = "triton" if uses_triton(subject.device.type) else backend
    calls = ("matmul", backend, 4), ("wgrad", backend, 2), ("activate", fused, 2), ("activate_backward", fused, 1)
    assert used == {KernelUse(f"experts.{name}", served_by): count for name, served_by, count in calls}


@contract("experts", devices=["cpu"])
def test_small_experts_share_one_matmul(subject):
    case = Call(Routing(32, 3, ((1, 0), (7, 400))), 64, 64, torch.float32)
    with mock.patch.object(torch, "mm", wraps=torch.mm) as mm, mock.patch.object(torch, "bmm", wraps=torch.bmm) as bmm:
        step_of(subject, subject.impl, case)()
    # Six matmuls, each as one batch and one call for the swamped expert.
    assert (bmm.call_count, mm.call_count) == (6, 6)


def measure_step(subject, case):
    step = step_of(subject, subject.impl, case)
    with emulator.measure() as measured:
        step()
    return measured


@contract("experts", devices=["emulated"])
@pytest.mark.parametrize("counts_on_device", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_vendors_operators_run_and_the_host_never_waits(subject, activation, counts_on_device):
    measured = measure_step(
        subject, replace(MANY, activation=activation, counts_on_device=counts_on_device, recompute=True)
    )
    assert (measured.host_syncs, measured.cpu_fallbacks, measured.operators["npu_grouped_matmul"]) == (0, 0, 6)
    if activation == "swiglu":
        # Forward, the recompute, and the probabilities' gradient.
        assert (measured.operators["npu_swiglu"], measured.operators["npu_swiglu_backward"]) == (3, 1)


@contract("experts", "grouped_mlp", devices=["emulated"])
def test_fewer_launches_than_the_formula(subject):
    launches = []
    for package in (mindspeed_ref, subject.impl):
        step = step_of(subject, package, MANY)
        with emulator.measure() as measured:
            step()
        launches.append(measured.launches)
    assert_saving(subject, "experts", "launches at 32 experts", baseline=launches[0], measured=launches[1])


@contract("experts", devices=["npu"])
@pytest.mark.parametrize(
    ("case", "limit"),
    [(Call(Routing(1025, 0, ((3, 2),)), 2, 2), "1024 groups"), (Call(Routing.of(1, 1), 65536, 1), "65535")],
    ids=["groups", "width"],
)
def test_beyond_the_vendors_limits_the_portable_kernel_runs_and_says_why(subject, case, limit):
    used, results = kernels_of(lambda: case.run(subject))
    case.judge(results, case.inputs(), case.upstream())
    reasons = {use.kernel: use.reason for use in used if use.backend == "portable"}
    assert reasons.keys() == {"experts.matmul", "experts.wgrad"}
    assert all(limit in reason for reason in reasons.values())
