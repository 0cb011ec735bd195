"""`split_master` and `merge_master`."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st

from conformance import tolerances
from conformance.compare import assert_identical, assert_same_error, assert_saving
from conformance.contract import contract
from conformance.differentiate import poisoned_memory, unchanged
from conformance.meters import storage_bytes
from conformance.strategies import LAYOUTS, lay_out, seeds, sizes

NAMES = ("master-weights", "split_master", "merge_master")
# Around each point where rounding changes.
LOW_HALVES = (0x0000, 0x0001, 0x7FFF, 0x8000, 0x8001, 0xFFFF)
# Zero, the ends of the subnormals, an even and an odd weight, a carry into the exponent, the largest, Inf and NaNs.
HIGH_HALVES = (0x0000, 0x007F, 0x0080, 0x3F80, 0x3F81, 0x3FFF, 0x7F7F, 0x7F80, 0x7F81, 0x7FC0, 0x7FFF)


def from_halves(high, low):
    return (high * 2**16 + low).to(torch.int32).view(torch.float32)


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    # The share of elements whose halves are taken from the lists above. The others are random bits.
    awkward: float = 0.5
    layout: str = "contiguous"
    seed: int = 0

    def master(self):
        generator = torch.Generator().manual_seed(self.seed)

        def halves(special):
            random, choice = (torch.randint(top, self.shape, generator=generator) for top in (2**16, len(special)))
            chosen = torch.rand(self.shape, generator=generator) < self.awkward
            return torch.where(chosen, torch.tensor(special)[choice], random)

        signed = (*HIGH_HALVES, *(high + 0x8000 for high in HIGH_HALVES))
        return lay_out(from_halves(halves(signed), halves(LOW_HALVES)), self.layout)


shapes = st.one_of(st.tuples(sizes(5000)), st.lists(sizes(17), max_size=3).map(tuple))
cases = st.builds(Case, shapes, st.sampled_from((0.0, 0.5, 1.0)), st.sampled_from(LAYOUTS), seeds())


def check_round_trip(subject, master, layout="contiguous"):
    placed = subject.place(master)
    with unchanged({"master": placed}), poisoned_memory():
        weight, residual = subject.impl.split_master(placed)
    # torch's own NaN depends on the code path that the cast takes.
    assert_identical("weight", weight, master.bfloat16(), any_nan=True)
    assert residual.nbytes <= tolerances.RESIDUAL_BYTES_PER_PARAMETER * master.numel() + tolerances.RESIDUAL_SPARE_BYTES
    # The master must come from the two parts alone.
    placed.zero_()
    weight = subject.place(lay_out(weight.cpu(), layout))
    with unchanged({"weight": weight, "residual": residual}), poisoned_memory():
        merged = subject.impl.merge_master(weight, residual)
    assert_identical("master", merged, master, any_nan=not subject.is_ours)


@contract(*NAMES, portable=True, examples=60, cases=cases, always=[Case((0,)), Case(()), Case((3, 70_001), 1.0)])
def test_the_weight_is_the_cast_and_the_master_returns(subject, case):
    check_round_trip(subject, case.master(), case.layout)


@contract(*NAMES, portable=True)
def test_every_weight_at_every_rounding_boundary(subject):
    check_round_trip(subject, from_halves(torch.arange(2**16)[:, None], torch.tensor(LOW_HALVES)))


@contract(*NAMES, portable=True, depth="deep")
@pytest.mark.parametrize("sixteenth", range(16))
def test_every_fp32_pattern(subject, sixteenth):
    run = torch.arange(2**20, dtype=torch.int32)
    for start in range(-(2**31) + sixteenth * 2**28, -(2**31) + (sixteenth + 1) * 2**28, len(run)):
        master = (run + start).view(torch.float32)
        weight, residual = subject.impl.split_master(subject.place(master))
        assert_identical("weight", weight, master.bfloat16(), any_nan=True)
        assert_identical("master", subject.impl.merge_master(weight, residual), master, any_nan=not subject.is_ours)


@contract(*NAMES, ours=True, portable=True, examples=15, cases=cases, always=[Case((4099,), 1.0)])
def test_an_overwritten_weight_is_still_what_the_master_rounds_to(subject, case):
    _, residual = subject.impl.split_master(subject.place(case.master()))
    weight = Case(case.shape, 1.0, seed=case.seed + 1).master().bfloat16()
    merged = subject.impl.merge_master(subject.place(weight), residual)
    assert_identical("rounded master", merged.cpu().bfloat16(), weight, any_nan=True)


@contract(*NAMES)
def test_the_parts_are_smaller_than_a_weight_and_a_master(subject):
    master = subject.place(Case((2**16,)).master())
    measured = storage_bytes(subject.impl.split_master(master))
    allowed = (2 + tolerances.RESIDUAL_BYTES_PER_PARAMETER) * master.numel() + tolerances.RESIDUAL_SPARE_BYTES
    baseline = storage_bytes([master, master.bfloat16()])
    assert_saving(
        subject,
        "master-weights",
        "a weight and its master",
        baseline=baseline,
        measured=measured,
        at_most=allowed / baseline,
    )


@contract(*NAMES)
def test_bad_arguments_are_named(subject):
    master = subject.place(torch.ones(40))
    for bad in (master.bfloat16(), master.half(), master.int(), [1.0]):
        assert_same_error(subject, "master", lambda package, bad=bad: package.split_master(bad))

    def merging(change_weight, change_residual):
        def merge(package):
            weight, residual = package.split_master(master)
            package.merge_master(change_weight(weight), change_residual(residual))

        return merge

    assert_same_error(subject, "weight", merging(torch.Tensor.half, torch.clone))
    assert_same_error(subject, "residual", merging(torch.clone, lambda residual: residual[:-1]))
    assert_same_error(subject, "residual", merging(lambda weight: weight[:8], torch.clone))
    assert_same_error(subject, "residual", merging(torch.clone, torch.Tensor.float))
