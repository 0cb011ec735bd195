"""The summary of many seeds, from reports that are already there."""

import json
import runpy

import pytest


@pytest.fixture
def summarize(request, tmp_path):
    def run(*seeds, depths=("quick",) * 3, more=((),) * 3):
        for seed, (verdict, shares) in enumerate(seeds, 1):
            plain = {"name": "a", "verdict": verdict, "cases": 2, "message": None, "replay": f"again {seed}"}
            contracts = [{**plain, "share_by_rule": {"bias": share}} for share in shares]
            contracts += [{**plain, "share_by_rule": {}, **contract} for contract in more[seed - 1]]
            report = {"impl": "mindspeed_npu", "device": "cpu", "depth": depths[seed - 1], "verdict": verdict}
            (tmp_path / f"seed-{seed}.json").write_text(json.dumps({**report, "contracts": contracts}))
        main = runpy.run_path(str(request.config.rootpath / "tools" / "seeds.py"))["main"]
        return main([str(tmp_path), "--seeds", str(len(seeds))])

    return run


def test_each_seed_counts_with_its_closest_case(summarize, capsys):
    assert summarize(("conforms", [0.5, 0.1]), ("conforms", [0.2]), ("conforms", [0.1, 0.9])) == 0
    output = capsys.readouterr().out
    assert "| bias | 0.5000 | 0.9000 |" in output
    assert "3 of 3 seeds conform on cpu, over 10 cases" in output


def test_one_failing_seed_fails_the_run_and_is_named(summarize, capsys):
    assert summarize(("conforms", [0.5]), ("fails", [1.5])) == 1
    assert "fails: again 2" in capsys.readouterr().out


def test_reports_of_different_runs_are_not_mixed(summarize, capsys):
    with pytest.raises(SystemExit, match="2"):
        summarize(("conforms", [0.5]), ("conforms", [0.5]), depths=("quick", "deep"))
    assert "mixes" in capsys.readouterr().err


@pytest.mark.parametrize("second", [[], [{"name": "b", "message": "needs 2 ranks, above --max-ranks"}]])
def test_a_narrower_run_is_not_counted_with_whole_ones(summarize, capsys, second):
    with pytest.raises(SystemExit, match="2"):
        summarize(("conforms", [0.5]), ("conforms", [0.5]), more=([{"name": "b"}], second))
    assert "mixes" in capsys.readouterr().err
