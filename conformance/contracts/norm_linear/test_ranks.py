"""`norm_linear` on several ranks, with and without sequence parallelism."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from conformance.compare import assert_identical, assert_same_error, assert_saving, assert_statistics
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, Case, with_each_norm
from conformance.contracts.norm_linear.parallel import Sharded, sharded_cases
from conformance.differentiate import differentiate, poisoned_memory
from conformance.meters import Collectives, NewStorages
from conformance.strategies import SPECIALS, Fill
from conformance.tolerances import STATISTICAL_ROWS


def run_part(subject, case, package=None, recompute=None):
    group = case.group()
    share = case.share if recompute is None else replace(case.share, recompute=recompute)
    impl = import_module(package) if package else subject.impl
    operator = share.operator(impl, group=group, sequence_parallel=case.sequence_parallel)
    with poisoned_memory():
        return differentiate(operator, *case.part(group), subject.device, frozen=share.frozen)


def run_both_ways(subject, case):
    return run_part(subject, case), run_part(subject, case, recompute=not case.share.recompute)


AWKWARD = [
    Sharded(share, sequence_parallel)
    for sequence_parallel in (False, True)
    for share in (
        *with_each_norm(Case(leading=(3, 2), dtype=torch.float32)),
        Case(leading=(0, 2)),
        Case(frozen=("weight",), fill=Fill(layout="transposed"), upstream_layout="transposed"),
        Case(frozen=("x",), zero_centered_gamma=True),
        Case(frozen=("x", "norm_weight", "norm_bias")),
    )
]


@contract(
    FEATURE,
    "norm_linear",
    ranks=(2, 4, 8),
    cases=lambda world: sharded_cases(world, SPECIALS),
    always=[*AWKWARD, Sharded(Case(), True, tp=2), Sharded(Case(), True, tp=1)],
    examples=18,
)
def test_ranks_together_compute_the_whole_with_or_without_recompute(ranks, case):
    results = ranks.run(run_both_ways, case)
    case.judge([first for first, _ in results])
    for rank, (first, second) in enumerate(results):
        for name in first:
            assert_identical(
                f"{name} on rank {rank} under the other recompute", second[name], first[name], any_nan=True
            )


@contract(FEATURE, "norm_linear", ranks=(2, 3))
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_rows_and_ranks_that_no_chunk_divides(ranks, sequence_parallel):
    for share in (Case(leading=(131, 2), dtype=torch.float32), Case(leading=(1031,), norm="layer")):
        case = Sharded(share, sequence_parallel)
        case.judge(ranks.run(run_part, case))


def run_without_a_group(subject):
    case = Case(fill=Fill(torch.distributed.get_rank()))
    for sequence_parallel in (False, True):
        case.judge(case.run(subject.impl, subject.device, sequence_parallel=sequence_parallel))


@contract(FEATURE, "norm_linear", ranks=2)
def test_no_group_is_no_parallelism_though_to_torch_it_is_the_world(ranks):
    ranks.run(run_without_a_group)


@contract(FEATURE, "norm_linear", ranks=2, depth="default")
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_many_rows_are_as_accurate_as_the_references_on_the_same_ranks(subject, ranks, sequence_parallel):
    rows = STATISTICAL_ROWS // (ranks.size if sequence_parallel else 1)
    share = Case(leading=(rows,), width=136, out=68, norm="layer", fill=Fill(seed=subject.seed % 2**16))
    case = Sharded(share, sequence_parallel)
    results, reference = (case.join(ranks.run(run_part, case, package)) for package in (None, "mindspeed_ref"))
    for name, exact in case.whole(ranks.size).oracle().items():
        assert_statistics(name, results[name].to(share.dtype), exact, reference[name].to(share.dtype))


def kept_bytes(subject, case):
    group = case.group()
    inputs = {name: subject.place(tensor).requires_grad_() for name, tensor in case.part(group)[0].items()}
    with NewStorages(subject.device) as storages:
        output = case.share.operator(subject.impl, group=group, sequence_parallel=case.sequence_parallel)(**inputs)
    return storages.live_bytes() - output.untyped_storage().nbytes()


@contract(FEATURE, "norm_linear", ranks=2, ours=True)
def test_sequence_parallelism_keeps_no_gathered_rows(subject, ranks):
    share = Case(leading=(16, 2), width=64)
    whole = ranks.run(kept_bytes, Sharded(replace(share, leading=(16 * ranks.size, 2)), False))
    for baseline, measured in zip(whole, ranks.run(kept_bytes, Sharded(share, True)), strict=True):
        what = "fused norm activations, by SP"
        assert_saving(subject, FEATURE, what, baseline=baseline, measured=measured, at_most=1 / ranks.size)


def collective_sizes(subject, case):
    case.group()
    with Collectives() as meter:
        run_part(subject, case)
    return [call.nbytes for call in meter.calls]


@contract(FEATURE, "norm_linear", ranks=2, ours=True)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_no_rows_start_no_collective(ranks, sequence_parallel):
    assert all(ranks.run(collective_sizes, Sharded(Case(leading=(1, 2)), sequence_parallel)))
    assert not any(ranks.run(collective_sizes, Sharded(Case(leading=(0, 2)), sequence_parallel)))


def refuse_a_single_row(subject):
    inputs = {name: subject.place(tensor) for name, tensor in Case(leading=()).inputs().items()}
    group = torch.distributed.group.WORLD
    assert_same_error(subject, "x", lambda package: package.norm_linear(**inputs, group=group, sequence_parallel=True))


@contract(FEATURE, "norm_linear", ranks=2)
def test_sequence_parallelism_needs_a_sequence_axis(ranks):
    ranks.run(refuse_a_single_row)
