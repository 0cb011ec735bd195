"""Many failing contracts make one finding for each cause, and only MindSpeed's errors make any."""

from dataclasses import dataclass
from unittest import SkipTest

import pytest

from conformance.against import NoStandInError, trials
from conformance.against.causes import Failed, findings_of
from conformance.against.trials import Trial, predicting_failure
from conformance.plugin.session import _skip_if_we_lack
from conformance.probes.blame import only_their_errors
from conformance.probes.probe import _Probe
from conformance.probes.results import shown
from conformance.ranks import RankHang
from conformance.run.evidence import Evidence


def trial(probe, flags, fails=True, rests_on=(), place=None):
    return Trial(f"{probe} {flags}", probe, flags.split(), rests_on, probe if fails else "", place=place)


def found(*trials, others=()):
    failures = [Failed(each.contract, "experts", [], "", Evidence(), "") for each in trials if each.failed]
    return [(f.title, f.flags, f.avoided_by, len(f.seen_by)) for f in findings_of([*failures, *others], trials)]


def test_a_fault_of_one_flag_is_one_finding():
    trials = [trial("output", "a", False), trial("output", "a b"), trial("output", "a b c")]
    trials += [trial("gradients", "a b", rests_on=["output"]), trial("frozen", "a", rests_on=["output"])]
    assert found(*trials) == [("output", "a b", "drop b", 3), ("frozen", "a", None, 1)]
    assert predicting_failure(trials, ["output"], ["b", "z"]) is trials[1]


def test_a_fault_that_a_flag_cures_does_not_hide_the_next():
    trials = [trial("output", "a"), trial("output", "a cure", False), trial("output", "a cure b")]
    assert found(*trials) == [("output", "a", "add cure", 1), ("output", "a cure b", "drop b", 1)]
    assert predicting_failure(trials, ["output"], ["a", "c"]) is trials[0]
    assert predicting_failure(trials, ["output"], ["a", "cure", "c"]) is None


def test_crashes_are_told_apart_by_their_line():
    trials = [trial("x", "a", place="f.py:1"), trial("y", "b", place="f.py:1"), trial("x", "a c", place="f.py:2")]
    assert found(*trials) == [("x", "a", None, 2), ("x", "a c", None, 1)]


def test_an_operators_failures_are_grouped_by_their_line():
    crash, wrong = "../mindspeed/ops/gmm.py:7: in gmm\nE   IndexError: no", "E   conformance.compare.Mismatch: off"
    messages = enumerate([crash, wrong, crash, wrong])
    others = [Failed(str(n), "experts", ["grouped_mlp"], text, Evidence(flags="a"), "") for n, text in messages]
    assert found(others=others) == [
        ("grouped_mlp raises", "a", None, 2),
        ("grouped_mlp breaks its contract", "a", None, 2),
    ]


def test_an_error_in_our_own_lines_is_not_mindspeeds():
    with pytest.raises(SkipTest, match=r"our results\.py does not fit"), only_their_errors():
        shown(type("Odd", (), {"__repr__": None})())
    with pytest.raises(KeyError), only_their_errors():
        raise KeyError("theirs")


@pytest.mark.parametrize(
    "failure", [NoStandInError("none for x"), AssertionError("rank 0\na.NoStandInError: none for x")]
)
def test_a_stand_in_that_backward_misses_is_not_mindspeeds_fault(failure):
    with pytest.raises(pytest.skip.Exception, match=r"^none for x$"):
        _skip_if_we_lack(failure)


def test_a_hang_at_the_start_is_waited_for_once(tmp_path, monkeypatch):
    @dataclass
    class Hanging:
        environment: dict
        size: int = 1

        def run(self, *_):
            raise RankHang('--- rank 0 of 1 hung:\n  File "<frozen importlib._bootstrap>", line 241 in _load\n')

    monkeypatch.setenv(trials.SCRATCH_VARIABLE, str(tmp_path))
    probe = _Probe(lambda config: {}, "contract", "fault", (), (), (), Hanging({}))
    with pytest.raises(RankHang):
        probe.check(("--bf16",))
    with pytest.raises(SkipTest, match="hangs as it starts, under --bf16"):
        probe.check(("--fp16",))
