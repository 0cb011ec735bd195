"""The plugin, on a small suite of its own whose outcomes are known."""

import json
import os
import re
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from conformance.run import implementations
from tests.released.keys import assert_keeps_keys

CONTRACTS = """
import os, time
import torch
from hypothesis import strategies as st
from conformance.compare import assert_identical, assert_saving, assert_share
from conformance.contract import contract

@contract("compression", "compress", cases=st.integers(), examples=12)
def test_passes(subject, case):
    assert_share("error", 1, 4)
    assert_saving(subject, "compression", "codec bytes", baseline=100, measured=70)

def broken_from_17(subject, case):
    assert_identical("<values> \\x1b", torch.tensor([0, min(case, 16)]), torch.tensor([0, case]))

@contract("experts", "grouped_mlp", cases=st.integers(0, 1000))
def test_fails(subject, case):
    broken_from_17(subject, case)

@contract("experts", "grouped_mlp", cases=st.lists(st.integers(0, 1), min_size=3, max_size=3), ranks=(2, 4))
def test_fails_on_ranks(ranks, case):
    assert sum(ranks.run(own_element, case)) == 0

def own_element(subject, case):
    return case[torch.distributed.get_rank()]

@contract("norm-linear", "norm_linear")
def test_is_absent():
    raise AssertionError("it must not run")

@contract("param-sync", "sync_params", cases=st.integers(), always=[41])
def test_crashes(case):
    os.abort()

@contract("param-sync", "sync_params", ranks=2)
def test_is_spared_after_the_crash():
    os.abort()

@contract("master-weights", "split_master", depth="deep")
def test_hangs():
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def suite(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "test_small.py").write_text(CONTRACTS)
    (folder / "theirs.py").write_text("compress = grouped_mlp = sync_params = split_master = None")

    def run(*arguments):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "conformance.plugin",
            "--exit-with-verdict",
            "--impl",
            "theirs",
        ]
        environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath)}
        return subprocess.run(
            [*command, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
        )

    run.folder = folder
    return run


def test_a_run_is_reported_alike_in_terminal_json_and_junit_and_its_failure_replays(suite):
    run = suite(
        "-n", "1", "--max-ranks", "2", "--json", "new/report.json", "--junit", "report.xml", "--html", "report.html"
    )
    assert run.returncode == 1, run.stdout + run.stderr
    verdicts = {
        "compression": "conforms",
        "master-weights": "not run",
        "experts": "fails",
        "norm-linear": "absent",
        "param-sync": "fails",
        "attention": "not run",
        "models": "not run",
    }

    rows = {line.split()[0]: " ".join(line.split()) for line in run.stdout.splitlines() if line.strip()}
    assert rows["compression"] == "compression 12 0.2500 30.0% of codec bytes cpu conforms"
    assert all(rows[feature].endswith(verdict) for feature, verdict in verdicts.items())
    assert "not run: needs 4 ranks, above --max-ranks (1 contract)" in run.stdout
    assert re.search(r"theirs DOES NOT CONFORM on cpu .* Judged: only compression, experts, param-sync", run.stdout)
    assert re.search(r"param-sync\. Not run: [12] contracts?\.", run.stdout)

    report = json.loads((suite.folder / "new/report.json").read_text())
    assert (report["format_version"], report["verdict"], report["device"]) == (1, "fails", "cpu")
    assert_keeps_keys(report, "gate-conforms.json")
    assert_keeps_keys(report, "gate-fails.json")
    assert {feature["name"]: feature["verdict"] for feature in report["features"]} == verdicts
    contracts = {contract["name"].partition("::")[2]: contract for contract in report["contracts"]}
    assert contracts["test_fails"]["smallest_case"] == "17"
    assert "at [1], is 16" in contracts["test_fails"]["message"]
    assert contracts["test_fails_on_ranks[2ranks]"]["smallest_case"] == "[0, 1, 0]"

    assert contracts["test_crashes"]["smallest_case"] == "41"
    assert re.search("(?s)crashed the interpreter.*in test_crashes", contracts["test_crashes"]["message"])
    assert contracts["test_is_spared_after_the_crash"]["verdict"] == "not run"

    suites = ElementTree.parse(suite.folder / "report.xml").getroot()
    assert {s.get("name"): s.find("properties/property[@name='verdict']").get("value") for s in suites} == verdicts
    assert "<values>" in "".join(failure.text for failure in suites.iter("failure"))

    page = (suite.folder / "report.html").read_text()
    assert "<h1>theirs DOES NOT CONFORM on cpu" in page
    assert "&lt;values&gt;" in page
    assert "<values>" not in page

    replay = shlex.split(contracts["test_fails"]["replay"])
    assert contracts["test_fails"]["replay"] in run.stdout
    assert suite(*replay[1:], "--json", "replay.json").returncode == 1
    (replayed,) = json.loads((suite.folder / "replay.json").read_text())["contracts"]
    assert (replayed["cases"], replayed["smallest_case"]) == (1, "17")


def test_a_hang_gets_a_verdict(suite):
    run = suite("-n", "1", "--deep", "--only", "master-weights", "--timeout", "1")
    assert run.returncode == 1, run.stdout + run.stderr
    assert re.search("(?s)The contract hung.*in test_hangs", run.stdout)


DIES_IN_ITS_FIRST_BUILD = """
import os, pathlib
if not pathlib.Path("built").exists():
    pathlib.Path("built").touch()
    os._exit(3)
compress = None
"""


def test_a_name_is_absent_though_the_first_import_did_not_finish(suite):
    (suite.folder / "building.py").write_text(DIES_IN_ITS_FIRST_BUILD)
    run = suite("--impl", "building", "--only", "compression", "--only", "norm-linear")
    assert run.returncode == 2, run.stdout + run.stderr
    assert re.search(r"(?ms)^compression [^\n]* conforms$.*^norm-linear [^\n]* absent$", run.stdout)
    assert "norm-linear was not judged (absent: norm_linear)" in run.stdout


def test_a_longer_timeout_waits_for_a_slow_import(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time; time.sleep(1); compress = None")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(implementations, "_IMPORT_SECONDS", 0.01)
    assert implementations.absent_names("slow", {}, None) == []
    assert "norm_linear" in implementations.absent_names("slow", {}, 600)
