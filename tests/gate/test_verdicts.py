"""Nothing counts as conforming that was not judged, in this run."""

import json
import struct
from unittest import mock
from xml.etree import ElementTree

import pytest

from conformance import cli
from conformance.live.case import Case, CaseError
from conformance.report import content, files
from conformance.report.model import ContractResult, Report
from conformance.report.stale import remove_stale_reports
from conformance.run.settings import FEATURES, Settings


def result(features, verdict, ranks=1):
    return ContractResult("name", features.split(), [], ranks, verdict, message="why")


EXPERTS = result("experts", "conforms")
NO_GATHER = [result("param-sync", "conforms"), result("param-sync", "not run", 2)]


@pytest.mark.parametrize(
    ("contracts", "only", "verdict", "feature"),
    [
        ([EXPERTS, *NO_GATHER], (), "conforms", ("param-sync", "not run")),
        (NO_GATHER, (), "not run", ("param-sync", "not run")),
        ([EXPERTS, *NO_GATHER], ("experts", "param-sync"), "not run", ("param-sync", "not run")),
        ([*NO_GATHER, result("param-sync", "conforms", 2)], ("param-sync",), "conforms", ("param-sync", "conforms")),
        ([result("param-sync", "fails"), NO_GATHER[1]], ("param-sync",), "fails", ("param-sync", "fails")),
        ([EXPERTS, result("attention", "absent")], ("experts", "attention"), "not run", ("attention", "absent")),
        ([EXPERTS], ("experts", "models"), "not run", ("models", "not run")),
        ([result("experts models", "conforms"), result("models", "not run")], (), "conforms", ("models", "not run")),
    ],
)
def test_a_verdict_needs_the_features_own_contracts(contracts, only, verdict, feature, tmp_path):
    report = Report(Settings(features=only or FEATURES, required=only), contracts, 0)
    document = files.as_document(report)
    assert document["verdict"] == verdict
    assert feature in [(each["name"], each["verdict"]) for each in document["features"]]
    shown = [cell.verdict for cell in content.of_gate(document).verdicts[feature[0]] if cell]
    assert ("conforms" in shown) == (feature[1] == "conforms")
    files.write_junit(report, tmp_path / "report.xml")
    assert len([*ElementTree.parse(tmp_path / "report.xml").iter("error")]) == (verdict == "not run")


@pytest.mark.parametrize(
    ("words", "stays"),
    [
        ("--bad --json=old", False),
        ("faults --junit old", False),
        ("job -- --lr 1 --html link", False),
        ("--json old --help", True),
        ("--json old --json new", True),
        ("job --json old @old", True),
    ],
)
def test_only_the_report_that_a_run_would_write_is_removed(words, stays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text("conforms")
    (tmp_path / "link").symlink_to("old")
    remove_stale_reports(words.split())
    assert (tmp_path / "old").exists() == stays


@pytest.mark.parametrize("outcome", [{"side_effect": MemoryError}, {"side_effect": KeyError}, {"return_value": 1}])
def test_a_gate_that_breaks_gives_no_verdict(outcome):
    with mock.patch.object(cli, "run_to_end", **outcome):
        assert cli.main([]) == 2


def test_a_case_beyond_the_memory_is_refused_unread(tmp_path):
    size, path = 1 << 30, tmp_path / "large.safetensors"
    metadata = {"format": "mindspeed-conformance case", "version": "1"}
    header = json.dumps({"__metadata__": metadata, "w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.truncate(8 + len(header) + size)
    with (
        mock.patch("conformance.live.case.available_bytes", return_value=size),
        pytest.raises(CaseError, match="large"),
    ):
        Case.read(path)
