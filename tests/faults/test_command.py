"""`mindspeed-verify faults`, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from conformance.faults.command import main
from tests.released.keys import assert_keeps_keys

# One that fails in the process of the contract, and one that must reach the ranks.
SAMPLE = ("saved-master-has-another-dtype", "one-rank-skips-a-gather")


def test_a_sample_is_caught(request, subject, tmp_path):
    if subject.settings.device.kind != "cpu":
        pytest.skip("these faults run on the CPU, whatever the device")
    command = [sys.executable, "-m", "conformance", "faults", *(f"--fault={name}" for name in SAMPLE), "--shrink=1"]
    run = subprocess.run(
        [*command, "--json=faults.json", "--html=faults.html"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(request.config.rootpath), "PYTEST_ADDOPTS": "-k nothing"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "2 of 2 planted faults caught on cpu" in run.stdout
    report = json.loads((tmp_path / "faults.json").read_text())
    assert_keeps_keys(report, "faults.json")
    alone, on_ranks = report["faults"]
    assert alone["contract"].startswith("master_weights/")
    assert "--- rank" in on_ranks["message"]
    assert on_ranks["smallest_case"] in run.stdout
    assert all(name in (tmp_path / "faults.html").read_text() for name in SAMPLE)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--fault", "cast-truncate"], "did you mean cast-truncates?"),
        (["--fault", "cast-truncates", "--only", "compression"], "no fault fits"),
        (["--sample", "0"], "--sample"),
        (["--json", "same", "--html", "same"], "different files"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert cause in capsys.readouterr().err


def test_a_sample_follows_the_seed(capsys):
    samples = []
    for seed in ("1", "1", "2"):
        assert main(["--list", "--sample", "4", "--only", "experts", "--seed", seed]) == 0
        samples.append(capsys.readouterr().out)
    assert samples[0] == samples[1] != samples[2]
    assert samples[0].count("(experts)") == 4
