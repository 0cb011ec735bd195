import pytest
import torch
from hypothesis import strategies as st

from conformance.compare import Mismatch, assert_identical
from conformance.run import evidence
from conformance.search import search, search_evenly


@pytest.mark.parametrize(("largest_drawn", "smallest", "replayable"), [(1000, "17", True), (16, "900", False)])
def test_a_listed_case_that_fails_gives_way_to_a_shrunk_one(subject, largest_drawn, smallest, replayable):
    def check(case):
        assert case < 17

    with pytest.raises(AssertionError, match=f"{smallest} < 17"):
        search(subject, check, st.integers(0, largest_drawn), always=[3, 900], examples=200)
    found = evidence.take()
    assert (found.smallest_case, bool(found.replay_token)) == (smallest, replayable)


def crashes_when_empty(case):
    if case == 0:
        raise IndexError("no rows")
    assert_identical("rows", torch.tensor(min(case, 16)), torch.tensor(case))


def drawn(subject, largest):
    search(subject, crashes_when_empty, st.integers(0, largest), always=[0], examples=200)


def evenly(subject, largest):
    search_evenly(subject, crashes_when_empty, lambda _, number: 9 * number % (largest + 1), range, examples=200)


@pytest.mark.parametrize("run", [drawn, evenly])
@pytest.mark.parametrize(("largest", "error", "smallest"), [(1000, Mismatch, "17"), (16, IndexError, "0")])
def test_a_wrong_value_comes_before_a_crash_on_an_empty_input(subject, run, largest, error, smallest):
    with pytest.raises(error):
        run(subject, largest)
    assert evidence.take().smallest_case == smallest
