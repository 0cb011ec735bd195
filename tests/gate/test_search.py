import pytest
from hypothesis import strategies as st

from conformance.run import evidence
from conformance.search import search


@pytest.mark.parametrize(("largest_drawn", "smallest", "replayable"), [(1000, "17", True), (16, "900", False)])
def test_a_listed_case_that_fails_gives_way_to_a_shrunk_one(subject, largest_drawn, smallest, replayable):
    def check(case):
        assert case < 17

    with pytest.raises(AssertionError, match=f"{smallest} < 17"):
        search(subject, check, st.integers(0, largest_drawn), always=[3, 900], examples=200)
    found = evidence.take()
    assert (found.smallest_case, bool(found.replay_token)) == (smallest, replayable)
