"""`split_master` and `merge_master` in every way of use."""

from functools import partial

import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.strategies import Fill
from conformance.uses.round_trips import RoundTrip, play_round_trips
from conformance.uses.sessions import search_sessions

OPTIONS = {
    "shape": [(6, 7), (7, 6), (42,), (1,), (), (4099,)],
    "layout": ["contiguous"] * 3 + ["transposed", "offset", "every_other"],
}


def make(seed, shape, layout):
    return Fill(seed, layout=layout).make(shape, torch.float32)


def check(master, weight, residual):
    assert_identical("weight", weight, master.bfloat16())


@contract("master-weights", "split_master", "merge_master", portable=True)
def test_any_use_gives_the_master_back(subject):
    trip = RoundTrip(make, subject.impl.split_master, subject.impl.merge_master, check)
    search_sessions(subject, partial(play_round_trips, subject, trip, OPTIONS), OPTIONS, ["master"], examples=45)
