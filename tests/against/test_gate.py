"""`mindspeed-verify --against`, on a small package with MindSpeed's seams around our own layer."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import megatron.core
import pytest

from conformance import cli

SMALL = Path(__file__).with_name("small")
LAYER = ["--quick", "--max-ranks", "1", "--contract", "against/test_norm_linear.py"]


@pytest.fixture
def run(tmp_path, request):
    (tmp_path / "lm/megatron").mkdir(parents=True)
    (tmp_path / "lm/megatron/core").symlink_to(megatron.core.__path__[0])
    (tmp_path / "lm/megatron/training").symlink_to(SMALL / "training")

    def run(*command, planted="", path=()):
        folders = [request.config.rootpath, *path]
        environment = {**os.environ, "PLANTED": planted, "PYTHONPATH": os.pathsep.join(map(str, folders))}
        options = {"capture_output": True, "text": True, "timeout": 600}
        return subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, **options)

    return run


def gate(run, folder, *arguments, planted=""):
    options = ["--against", SMALL, "--megatron", "lm", "--device", "cpu", "--json", "r.json", "--html", "r.html"]
    done = run("-m", "conformance", *options, *arguments, planted=planted)
    assert (folder / "r.json").exists(), done.stdout + done.stderr
    report = json.loads((folder / "r.json").read_text())
    return done, report, {each["name"].partition("::test_")[2]: each for each in report["contracts"]}


def test_our_own_layer_conforms_and_what_is_lacking_is_not_blamed(run, tmp_path):
    done, report, contracts = gate(run, tmp_path, *LAYER, planted="compiled")
    assert (done.returncode, report["findings"]) == (0, []), done.stdout
    assert sum(each["verdict"] == "conforms" for each in contracts.values()) == 8
    assert contracts["the_norm_alone[--bf16]"]["verdict"] == "absent"
    (compiled,) = (each for name, each in contracts.items() if "--fp16" in name)
    assert compiled["verdict"] == "not run"
    assert "stand-in" in compiled["message"]
    assert report["headline"].startswith("MindSpeed (sources ")
    assert "conforms on cpu" in report["headline"]
    assert "Stand-ins used: none" in report["headline"]


def test_each_planted_fault_is_one_finding_whose_reproducer_shows_it(run, tmp_path):
    done, report, contracts = gate(run, tmp_path, *LAYER, planted="shifted twice frozen")
    assert done.returncode == 1, done.stdout
    found = {finding["title"]: finding for finding in report["findings"]}
    shifted = found.pop("A fresh fused layer starts from wrong values")
    assert (shifted["flags"], shifted["expected"]) == ("--bf16", "layer_norm_bias = [0, 0, 0, ...]")
    assert shifted["got"].startswith("[1, 1, 1, ...]")
    frozen = found.pop("Frozen weights: AttributeError")
    assert frozen["place"].startswith("mindspeed/layers.py:")
    assert frozen["avoided_by"] == "add --no-gradient-accumulation-fusion"
    assert list(found) == ["The bias is dropped, or both added and returned"]
    assert all(shifted["title"] in text for text in (done.stdout, (tmp_path / "r.html").read_text()))
    assert "--against" in contracts["a_fresh_layer[--bf16]"]["replay"]

    (tmp_path / "this_file.py").write_text(shifted["reproducer"])
    comment = " ".join(line.strip("# \\") for line in shifted["reproducer"].splitlines() if line.startswith("#"))
    command = ["-B", "this_file.py", *shlex.split(comment.partition("this_file.py")[2])]
    shown = run(*command, planted="shifted", path=[SMALL, tmp_path / "lm"])
    assert "AssertionError: (Parameter containing" in shown.stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--against nowhere", "does not exist"),
        ("--megatron .", "needs --against"),
        (f"--against {SMALL}", "no megatron.training"),
        (f"--against {SMALL} --impl mindspeed_ref", "exclude each other"),
        (f"--against {SMALL} --only attention", "judges only"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(words, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(words.split())
    assert complaint in capsys.readouterr().err
