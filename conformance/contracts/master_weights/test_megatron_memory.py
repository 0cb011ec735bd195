"""What aliased masters and compressed moments save in Megatron, between steps and at the peaks."""

from dataclasses import replace

import pytest
import torch

from conformance import tolerances
from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.contracts.master_weights.bench import COMPRESS, REUSE, Bench, Param, Setup
from conformance.contracts.master_weights.memory import held_bytes, metered

FP32 = torch.float32.itemsize
CHUNKS = ((Param(2**19), Param(2**17, "expert")), (Param(2**18),))
COUNT = sum(param.size for chunk in CHUNKS for param in chunk)
ONE_RANK = (pytest.mark.ranks(1), pytest.mark.depth("default"))


def hold(subject, setup):
    # The first of anything also makes lasting things, such as Megatron's globals.
    Bench(subject, replace(setup, chunks=((Param(1024),),))).train(0)
    return [held_bytes(subject, lambda setup=setup: Bench(subject, setup).train(0)) for setup in (setup.stock(), setup)]


@contract("master-weights")
@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(Setup(CHUNKS, REUSE), id="sharded", marks=pytest.mark.ranks(2)),
        pytest.param(Setup(CHUNKS, REUSE), id="alone", marks=ONE_RANK),
        pytest.param(Setup(CHUNKS, REUSE, distributed=False), id="replicated", marks=ONE_RANK),
        pytest.param(Setup(CHUNKS, {"fused_adamw": True}), id="fused", marks=ONE_RANK),
    ],
)
def test_only_a_residual_is_kept_of_each_master(ranks, setup):
    count = COUNT // ranks.size if setup.distributed else COUNT
    # The slack is for padding to whole pieces.
    allowed = tolerances.RESIDUAL_BYTES_PER_PARAMETER / FP32 + tolerances.ALLOCATOR_SLACK
    for stock, ours in ranks.run(hold, setup):
        masters = FP32 * count
        measured = masters - (stock - ours)
        assert_saving(
            ranks.subject, "master-weights", "fp32 masters", baseline=masters, measured=measured, at_most=allowed
        )


@contract("compression", ranks=2, depth="default")
def test_moments_stay_compressed(ranks):
    moments = 2 * FP32 * COUNT // ranks.size
    for stock, ours in ranks.run(hold, Setup(CHUNKS, COMPRESS)):
        measured, allowed = moments - (stock - ours), tolerances.OPTIMIZER_STATE_SHARE
        assert_saving(
            ranks.subject, "compression", "Adam's moments", baseline=moments, measured=measured, at_most=allowed
        )


def peaks(subject, setup):
    """The peak while building, and what a step needs beyond what is held before it."""
    with metered(subject) as meter:
        bench = Bench(subject, setup)
        building = meter.peak()
        bench.train(0).backward(1)
        bench.optimizer.prepare_grads()
        held, _ = meter.held(), meter.peak()
        bench.optimizer.step_with_ready_grads()
        return building, meter.peak() - held


@contract(("master-weights", "compression"), ranks=2, depth="default")
@pytest.mark.parametrize("distributed", [True, False])
def test_neither_building_nor_stepping_expands_the_state(ranks, distributed):
    count = 2**20
    setup = Setup(((Param(count * (ranks.size if distributed else 1)),),), {**REUSE, **COMPRESS}, distributed)
    for (stock_building, _), (building, scratch) in zip(
        *(ranks.run(peaks, s) for s in (setup.stock(), setup)), strict=True
    ):
        # The stated bound: the lower halves replace stock's masters, and only the carry bits come on top.
        assert building <= stock_building + (tolerances.RESIDUAL_BYTES_PER_PARAMETER - torch.int16.itemsize) * count
        # Less than one moment decoded whole, or one copy of the masters.
        assert 0 < scratch < FP32 * count


def run_for_long(subject, setup):
    with metered(subject) as meter:
        bench = Bench(subject, setup).train(*range(10))
    early = meter.held()
    bench.train(*range(10, 300))
    return early, meter.held()


@contract(("master-weights", "compression"), depth="default")
@pytest.mark.parametrize(
    "ranks",
    [pytest.param(1, marks=ONE_RANK), pytest.param(2, marks=[pytest.mark.ranks(2), pytest.mark.depth("deep")])],
    indirect=True,
)
def test_memory_does_not_grow_in_300_steps(ranks):
    setup = Setup(((Param(2**15 * ranks.size),),), {**REUSE, **COMPRESS}, bucket_size=10**6, overlap_gather=True)
    for early, late in ranks.run(run_for_long, setup):
        # Compressed sizes follow the data, but one piece leaked in the whole run would be far more.
        assert late <= early * (1 + tolerances.ALLOCATOR_SLACK)
