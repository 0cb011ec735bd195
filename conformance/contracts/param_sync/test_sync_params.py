"""`sync_params` leaves every rank with every shard, bit for bit, and touches nothing else."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st

import mindspeed_ref
from conformance import tolerances
from conformance.compare import assert_identical, assert_same_error, assert_saving
from conformance.contract import contract
from conformance.meters import Collectives
from conformance.ranks import subgroup
from conformance.strategies import FLOAT_DTYPES, seeds, sizes

# Elements on both sides of each bucket, in its storage, that no gather may touch.
MARGIN = 3


@dataclass(frozen=True)
class Bucket:
    shard: int
    dtype: torch.dtype = torch.bfloat16
    requires_grad: bool = False


@dataclass(frozen=True)
class Side:
    """The buckets of one group, of `ranks` ranks that lie `stride` apart."""

    buckets: tuple[Bucket, ...]
    ranks: int
    stride: int = 1

    def members(self, rank):
        first = rank - rank // self.stride % self.ranks * self.stride
        return range(first, first + self.ranks * self.stride, self.stride)


@dataclass(frozen=True)
class Case:
    dense: Side
    expert: Side
    which: str | None = None
    seed: int = 0

    def storages(self, name, rank):
        """Random bits, so NaNs of every payload, and different on every rank and in every bucket."""
        side, generator = getattr(self, name), torch.Generator().manual_seed(self.seed * 64 + rank * 2 + len(name) % 2)
        sizes = [(2 * MARGIN + bucket.shard * side.ranks) * bucket.dtype.itemsize for bucket in side.buckets]
        raw = [torch.randint(256, (size,), generator=generator, dtype=torch.uint8) for size in sizes]
        return [data.view(bucket.dtype) for data, bucket in zip(raw, side.buckets, strict=True)]


def cases(world):
    floats = st.builds(Bucket, sizes(3000), st.sampled_from(FLOAT_DTYPES), st.booleans())
    integers = st.builds(Bucket, sizes(3000), st.sampled_from((torch.uint8, torch.int16, torch.int32, torch.int64)))
    buckets = st.lists(floats | integers, max_size=4).map(tuple)
    shapes = [(ranks, stride) for ranks in (8, 4, 2) for stride in (1, 2, 4) if ranks * stride <= world] + [(1, 1)]
    sides = st.sampled_from(shapes).flatmap(lambda shape: st.builds(Side, buckets, *map(st.just, shape)))
    return st.builds(Case, sides, sides, st.sampled_from((None, "dense", "moe")), seeds())


def sync(subject, case, package):
    storages = {name: [subject.place(s) for s in case.storages(name, dist.get_rank())] for name in ("dense", "expert")}
    dense, expert = (
        [s[MARGIN:-MARGIN].requires_grad_(b.requires_grad) for s, b in zip(storages[name], side.buckets, strict=True)]
        for name, side in (("dense", case.dense), ("expert", case.expert))
    )
    dense_group, expert_group = (subgroup(side.ranks, side.stride) for side in (case.dense, case.expert))
    package.sync_params(dense, expert, dense_group=dense_group, expert_group=expert_group, which=case.which)
    return {name: [storage.detach().cpu() for storage in group] for name, group in storages.items()}


def sync_both(subject, case):
    return sync(subject, case, subject.impl), sync(subject, case, mindspeed_ref)


def by_construction(case, name, rank):
    side, storages = getattr(case, name), case.storages(name, rank)
    if case.which in (None, "dense" if name == "dense" else "moe"):
        for place, member in enumerate(side.members(rank)):
            for storage, theirs, bucket in zip(storages, case.storages(name, member), side.buckets, strict=True):
                shard = slice(MARGIN + place * bucket.shard, MARGIN + (place + 1) * bucket.shard)
                storage[shard] = theirs[shard]
    return storages


MIXED = Side((Bucket(70_001), Bucket(0), Bucket(1, torch.float32, True), Bucket(5, torch.float16)), 2)


@contract(
    "param-sync",
    "sync_params",
    ranks=(2, 4, 8),
    cases=cases,
    always=[*(Case(MIXED, MIXED, which) for which in (None, "dense", "moe")), Case(MIXED, Side(MIXED.buckets, 1))],
    examples=24,
)
def test_every_rank_gets_every_shard(ranks, case):
    check_every_rank(ranks, case)


@contract("param-sync", "sync_params", ranks=(3, 6), depth="default")
def test_a_group_whose_size_is_no_power_of_two(ranks):
    check_every_rank(ranks, Case(Side(MIXED.buckets, ranks.size), Side(MIXED.buckets, 3, ranks.size // 3)))


def check_every_rank(ranks, case):
    for rank, (actual, reference) in enumerate(ranks.run(sync_both, case)):
        for name in ("dense", "expert"):
            for index, expected in enumerate(by_construction(case, name, rank)):
                assert_identical(f"the reference's {name}[{index}] on rank {rank}", reference[name][index], expected)
                assert_identical(f"{name}[{index}] on rank {rank}", actual[name][index], expected)


@contract("param-sync", "sync_params", ranks=1, cases=cases, examples=6)
def test_a_lone_rank_keeps_its_buckets(ranks, case):
    ((actual, _),) = ranks.run(sync_both, case)
    for name in ("dense", "expert"):
        for index, expected in enumerate(case.storages(name, 0)):
            assert_identical(f"{name}[{index}]", actual[name][index], expected)


def gathered_bytes(subject, selectors):
    side = Side((Bucket(64), Bucket(32)), dist.get_world_size())
    subgroup(side.ranks)
    with Collectives() as meter:
        for which in selectors:
            sync(subject, Case(side, side, which), subject.impl)
    return sum(call.nbytes for call in meter.calls)


@contract("param-sync", "sync_params", ranks=2)
def test_a_selector_halves_the_traffic_of_two_optimizers(subject, ranks):
    unsplit, split = (ranks.run(gathered_bytes, selectors)[0] for selectors in ((None, None), ("dense", "moe")))
    assert_saving(
        subject, "param-sync", "gathered bytes", baseline=unsplit, measured=split, at_most=tolerances.SPLIT_SYNC_SHARE
    )


REFUSED = {
    "unknown selector": ("which", lambda good: {"which": "expert"}),
    "uneven dense bucket": ("dense", lambda good: {"dense": [good, good.new_zeros(3)]}),
    "uneven expert bucket": ("expert", lambda good: {"expert": [good.new_zeros(3)]}),
    "matrix": ("expert", lambda good: {"expert": [good.new_zeros(2, 2)]}),
    "strided bucket": ("dense", lambda good: {"dense": [good.new_zeros(8)[::2]]}),
    "no tensor": ("expert", lambda good: {"expert": [[1.0, 2.0]]}),
    "no list": ("dense", lambda good: {"dense": good}),
    "no group": ("expert_group", lambda good: {"expert_group": None}),
    "not a member": ("dense_group", lambda good: {"dense_group": dist.GroupMember.NON_GROUP_MEMBER}),
}


def refuse(subject, fault):
    argument, change = REFUSED[fault]
    before = torch.full((4,), float(dist.get_rank()))
    good, world = subject.place(before), dist.group.WORLD
    keywords = {"dense": [good], "expert": [good], "dense_group": world, "expert_group": world, **change(good)}
    assert_same_error(subject, argument, lambda package: package.sync_params(**keywords))
    assert_identical("a good bucket of a refused call", good, before)


@contract("param-sync", "sync_params", ranks=1)
def test_a_lone_rank_refuses_an_unknown_selector(ranks):
    ranks.run(refuse, "unknown selector")


@pytest.mark.parametrize("fault", list(REFUSED)[:3])
@contract("param-sync", "sync_params", ranks=2)
def test_bad_arguments_are_refused_before_anything_is_sent(ranks, fault):
    ranks.run(refuse, fault)


@pytest.mark.parametrize("fault", list(REFUSED)[3:])
@contract("param-sync", "sync_params", ranks=2, ours=True)
def test_what_is_no_bucket_or_no_group_is_refused(ranks, fault):
    ranks.run(refuse, fault)


@contract("param-sync", "sync_params", ours=True)
def test_a_single_process_needs_no_group(subject):
    for package in (subject.impl, mindspeed_ref):
        bucket = subject.place(torch.arange(5.0))
        package.sync_params([bucket], [], dense_group=None, expert_group=None)
        assert_identical("bucket", bucket, torch.arange(5.0))
