"""What swapping frees on the device, what it takes on the host, and that it gives that back."""

from dataclasses import replace

import pytest
import torch

from conformance import tolerances
from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.contracts.master_weights.bench import COMPRESS, REUSE, SWAP, Bench, Param, Setup
from conformance.contracts.master_weights.memory import held_bytes, metered
from conformance.meters import collect_garbage

FP32 = torch.float32.itemsize
# A master and two moments.
STATE = 3 * FP32
# No power of two, to which pinned allocations are rounded up.
SETUP = Setup(((Param(5 * 2**17), Param(2**17)),))
COUNT = sum(param.size for param in SETUP.chunks[0])
WARM_UP = ((Param(1024),),)
CARDS = ("npu", "cuda")
each_form = pytest.mark.parametrize(
    ("options", "host_bytes"),
    [
        pytest.param({}, STATE, id="alone"),
        pytest.param(REUSE, tolerances.RESIDUAL_BYTES_PER_PARAMETER + 2 * FP32, id="reuse"),
        pytest.param(COMPRESS, FP32 + 2 * FP32 * tolerances.OPTIMIZER_STATE_SHARE, id="compress"),
    ],
)


def hold_on_device(subject, setup):
    Bench(subject, replace(setup, chunks=WARM_UP)).train(0)

    def resumed(setup):
        bench = Bench(subject, setup).train(0)
        bench.optimizer.load_state_dict(bench.optimizer.state_dict())
        return bench

    return [held_bytes(subject, lambda each=each: resumed(each)) for each in (setup.stock(), setup)]


@contract("master-weights", ranks=1, devices=CARDS)
@pytest.mark.parametrize(
    "setup",
    [replace(SETUP, options=SWAP), replace(SETUP, options=SWAP | REUSE | COMPRESS, distributed=False)],
    ids=["alone", "composed"],
)
def test_the_device_holds_no_state_between_steps(ranks, setup):
    ((stock, ours),) = ranks.run(hold_on_device, setup)
    state = STATE * COUNT
    measured, allowed = max(state - (stock - ours), 0), tolerances.ALLOCATOR_SLACK
    what = "swapped state on the device"
    assert_saving(ranks.subject, "master-weights", what, baseline=state, measured=measured, at_most=allowed)


def step_peak(subject, setup):
    """Of the first step, which also makes the moments."""
    bench = Bench(subject, setup)
    bench.backward(0)
    bench.optimizer.prepare_grads()
    with metered(subject) as meter:
        bench.optimizer.step_with_ready_grads()
        return meter.peak()


@contract("master-weights", ranks=1, devices=CARDS)
@pytest.mark.parametrize(("options", "times"), [({}, 2), ({}, 4), (REUSE | COMPRESS, 4)], ids=["2", "4", "composed"])
def test_a_step_holds_its_share_of_the_state(ranks, options, times):
    (peak,) = ranks.run(step_peak, replace(SETUP, options={**SWAP, **options, "swap_optimizer_times": times}))
    assert 0 < peak <= tolerances.SWAP_PEAK_IN_SHARES * STATE * COUNT / times


def hold_on_host(subject, setup):
    """On the CPU the device is the host, so what stock keeps beside its state is subtracted."""
    Bench(subject, replace(setup, chunks=WARM_UP)).train(0)
    others = held_bytes(subject, lambda: Bench(subject, setup.stock()).train(0)) - STATE * COUNT
    with metered(subject) as meter:
        bench = Bench(subject, setup).train(0)
    held = meter.held()
    bench.optimizer = bench.members = None
    return held - others, meter.held() - others


@contract(("master-weights", "compression"), ranks=1, depth="default", devices=["cpu"])
@each_form
def test_the_host_holds_one_copy_until_the_optimizer_is_dropped(ranks, options, host_bytes):
    ((held, left),) = ranks.run(hold_on_host, replace(SETUP, options=SWAP | options))
    slack = tolerances.ALLOCATOR_SLACK * STATE * COUNT
    assert FP32 * COUNT < held <= host_bytes * COUNT + slack
    assert left <= slack


def pin(subject, setup):
    """The pinned bytes that torch has taken from the system, its cache included."""

    def pinned():
        collect_garbage()
        return torch.get_device_module(subject.device).host_memory_stats().get("allocated_bytes.current", 0)

    # Dropping this one empties the cache.
    Bench(subject, replace(setup, chunks=WARM_UP)).train(0)
    before, bench = pinned(), Bench(subject, setup).train(0)
    held = pinned()
    # The model lives on.
    bench.optimizer = bench.members = None
    return held - before, pinned() - before


@contract("master-weights", ranks=1, devices=CARDS)
@each_form
def test_pinned_memory_goes_back_to_the_system(ranks, options, host_bytes):
    if not hasattr(torch.get_device_module(ranks.subject.device), "host_memory_stats"):
        pytest.skip("this torch does not count pinned memory")
    ((held, left),) = ranks.run(pin, replace(SETUP, options=SWAP | options))
    assert FP32 * COUNT <= held <= host_bytes * COUNT * (1 + tolerances.ALLOCATOR_SLACK)
    assert left <= 0
