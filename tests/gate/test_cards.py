import pytest

from conformance.ranks.cards import CardLease


def test_leases_never_overlap_even_when_runs_see_other_cards(tmp_path):
    first = CardLease(tmp_path / "card", ["4", "5", "6"])
    second = CardLease(tmp_path / "card", ["5", "6", "7"], wait_seconds=0.2)
    first.acquire(2)
    second.acquire(2)
    assert (first.held, second.held) == ([0, 1], [1, 2])

    with pytest.raises(TimeoutError, match="3 cards did not come free"):
        second.acquire(3)
    assert second.held == []

    first.release()
    second.acquire(3)
    assert second.held == [0, 1, 2]


def test_more_cards_than_are_visible_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="only 1 cards are visible"):
        CardLease(tmp_path / "card", ["0"]).acquire(2)
