"""The JSON that f0c7486 wrote is still read whole. `keys.py` holds today's writers to it."""

import html
import json
import runpy
import shlex
import shutil

import pytest

from benchmarks import results, table
from conformance.cli import main
from conformance.report.page import write_page
from tests.released.keys import FOLDER, assert_keeps_keys, stored

SHOWN = {
    "gate-conforms.json": lambda report: [saving["what"] for f in report["features"] for saving in f["savings"]],
    "gate-fails.json": lambda report: [c[key] for c in report["contracts"] for key in ("smallest_case", "replay")],
    "job.json": lambda report: [
        *report["partial"],
        *report["notes"],
        *report["flags"]["modelled"],
        *report["features"],
    ],
    "faults.json": lambda report: [fault[key] for fault in report["faults"] for key in ("name", "symptom")],
}


@pytest.mark.parametrize("name", SHOWN)
def test_a_report_becomes_a_page(name, tmp_path):
    report = stored(name)
    write_page(report, tmp_path / "page.html")
    page, details = html.unescape((tmp_path / "page.html").read_text("utf-8")), SHOWN[name](report)
    assert details
    assert [text for text in (report["headline"], *details) if text not in page] == []


@pytest.mark.parametrize(("name", "status"), [("gate-conforms.json", 0), ("gate-fails.json", 1)])
def test_a_gate_report_counts_as_its_seed(name, status, request, tmp_path, capsys):
    shutil.copy(FOLDER / name, tmp_path / "seed-1.json")
    summarize = runpy.run_path(str(request.config.rootpath / "tools" / "seeds.py"))["main"]
    assert summarize([str(tmp_path), "--seeds", "1"]) == status
    cases = sum(contract["cases"] for contract in stored(name)["contracts"])
    assert f"{1 - status} of 1 seeds conform on cpu, over {cases} cases" in capsys.readouterr().out


def test_benchmark_results_give_their_table_and_are_written_back_whole(tmp_path):
    rows = results.load(FOLDER / "benchmarks.json")
    assert "| 2^14 parameters: time | 0.480 ms | fused AdamW + copy: 0.244 ms | **0.53x**" in table.markdown(rows)
    results.save(tmp_path / "results.json", rows)
    assert_keeps_keys(json.loads((tmp_path / "results.json").read_text("utf-8")), "benchmarks.json")
    assert results.load(tmp_path / "results.json") == rows


@pytest.mark.depth("default")
def test_a_job_is_replayed_to_the_same_verdict_and_keys(subject, tmp_path):
    if subject.settings.device.kind != "cpu":
        pytest.skip("the stored job ran on the CPU")
    report = stored("job.json")
    # Without a world size, as then, so that there is a note.
    _, command, *words = shlex.split(report["replay"].replace("--world-size 1", ""))
    # The replay leaves out the flags that were not followed.
    main([command, "--json", str(tmp_path / "job.json"), *words, "--lr", "1e-4", *report["partial"]])
    today = json.loads((tmp_path / "job.json").read_text("utf-8"))
    assert (today["verdict"], today["format_version"]) == (report["verdict"], report["format_version"])
    assert_keeps_keys(today, "job.json")


def test_a_lost_key_and_a_changed_type_are_noticed():
    (fault,) = (report := stored("faults.json"))["faults"]
    assert_keeps_keys({**report, "new": 1}, "faults.json")
    for changed in ({**fault, "cases": "1"}, {key: value for key, value in fault.items() if key != "hinted"}):
        with pytest.raises(AssertionError, match=r"faults\[\]\.(cases|hinted)"):
            assert_keeps_keys({**report, "faults": [changed]}, "faults.json")
