"""The gate passes a legal rewrite, and leads the author of the example to a small case."""

import json
import os
import subprocess
import sys
from importlib import import_module

import pytest

AREAS = {"experts": "grouped_mlp", "norm_linear": "norm_linear", "master_weights": "MasterAdamW", "attention": "attend"}


@pytest.fixture
def verify(request, subject, tmp_path):
    if subject.settings.device.kind != "cpu":
        pytest.skip("these modules are judged on the CPU")

    def run(impl, contract):
        root, report = request.config.rootpath, tmp_path / "report.json"
        options = ["--impl", impl, "--contract", contract, "--device", "cpu", "--quick", "--json", report]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(root), str(tmp_path)])}
        command = [sys.executable, "-m", "conformance", *options]
        done = subprocess.run(command, cwd=root / "examples", env=environment, capture_output=True, timeout=600)
        assert report.exists(), done.stdout + done.stderr
        return json.loads(report.read_text())

    return run


@pytest.mark.depth("deep")
@pytest.mark.parametrize("rewrite", ["fewer_roundings", "more_roundings", "other_order", "in_fp32", "in_fp64"])
@pytest.mark.parametrize("area", AREAS)
def test_every_legal_rewrite_conforms(verify, rewrite, area):
    if not hasattr(import_module(f"conformance.faults.rewrites.{rewrite}"), AREAS[area]):
        pytest.skip("the rewrite has no such operator")
    assert verify(f"conformance.faults.rewrites.{rewrite}", area)["verdict"] == "conforms"


@pytest.mark.depth("default")
@pytest.mark.parametrize("rewrite", ["more_roundings", "in_fp64"])
def test_a_norm_may_round_at_every_step_or_only_once(verify, rewrite):
    report = verify(f"conformance.faults.rewrites.{rewrite}", "norm_linear/test_values.py")
    assert report["verdict"] == "conforms"


@pytest.mark.depth("deep")
def test_the_examples_mistake_is_found_and_shrunk(verify):
    (result,) = verify("own_kernel", "experts/test_arithmetic.py::test_small_integers_are_exact")["contracts"]
    assert result["verdict"] == "fails"
    assert "--case=" in result["replay"]


@pytest.mark.depth("default")
def test_a_verdict_speaks_only_for_what_was_judged(verify, tmp_path):
    (tmp_path / "part.py").write_text("from mindspeed_ref import MasterAdamW\ncompress = None\n")
    report = verify("part", "master_weights")
    features = {feature["name"]: feature for feature in report["features"]}
    assert (features["master-weights"]["verdict"], features["compression"]["verdict"]) == ("conforms", "absent")
    assert features["master-weights"]["names_not_judged"] == ["merge_master", "split_master"]
    assert report["headline"].endswith("Judged: only master-weights. Not judged: merge_master, split_master.")
