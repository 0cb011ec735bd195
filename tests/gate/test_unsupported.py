"""What a module declares as unsupported is listed, and neither fails nor counts as conforming."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import mindspeed_npu
from conformance.compare import Mismatch, assert_same_error
from conformance.run.settings import Settings
from conformance.run.subject import Subject
from conformance.run.unsupported import rules_of

THEIRS = """
import mindspeed_ref

UNSUPPORTED = [
    "empty inputs", "RMSNorm with a bias", "argument checks", ("data", "split_master", lambda call: len(call.master))
]
split_master = mindspeed_ref.split_master

def norm_linear(x, norm_weight, norm_bias, weight, bias=None, *, norm="rms", **options):
    assert x.numel() and (norm == "layer" or norm_bias is None)
    return mindspeed_ref.norm_linear(x, norm_weight, norm_bias, weight, bias, norm=norm, **options)
"""
CONTRACTS = """
import torch
from conformance.compare import assert_same_error
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import Case, cases

@contract("norm-linear", "norm_linear", cases=cases(), always=[Case(), Case((0,)), Case(norm="layer")], examples=3)
def test_some_cases(subject, case):
    case.judge(case.run(subject.impl))

@contract("norm-linear", "norm_linear")
def test_its_one_case(subject):
    Case().run(subject.impl)

@contract("norm-linear", "norm_linear")
def test_arguments(subject):
    assert_same_error(subject, "x", lambda package: package.norm_linear(None, None, None, None))

@contract("master-weights", "split_master")
def test_no_data(subject):
    pass

@contract("master-weights", "split_master", cases=cases(), examples=3)
def test_every_case(subject, case):
    subject.impl.split_master(torch.ones(3))
"""


def test_unsupported_cases_are_listed_apart_in_every_report(tmp_path, request):
    (tmp_path / "theirs.py").write_text(THEIRS)
    (tmp_path / "test_small.py").write_text(CONTRACTS)
    options = "--impl theirs --only norm-linear --only master-weights --json r.json --junit r.xml --html r.html"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "conformance.plugin", "--exit-with-verdict", *options.split()],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(request.config.rootpath)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 2, run.stdout + run.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert {each["name"].partition("::")[2]: each["verdict"] for each in report["contracts"]} == {
        "test_some_cases": "conforms",
        "test_its_one_case": "unsupported",
        "test_arguments": "unsupported",
        "test_no_data": "conforms",
        "test_every_case": "unsupported",
    }
    assert [(each["verdict"], each["names_not_judged"]) for each in report["features"]] == [
        ("unsupported", ["split_master"]),
        ("conforms", []),
    ]
    junit = ElementTree.parse(tmp_path / "r.xml")
    assert not list(junit.iter("failure"))
    for reason in ("empty inputs", "RMSNorm with a bias", "argument checks"):
        assert report["features"][1]["unsupported"][reason]
        assert f"unsupported: {reason} (" in run.stdout
        assert junit.find(f".//property[@name='unsupported'][@value='{reason}']") is not None
        assert f"<summary>{reason} " in (tmp_path / "r.html").read_text()


def test_our_own_package_can_declare_nothing(monkeypatch):
    monkeypatch.setattr(mindspeed_npu, "UNSUPPORTED", ["empty inputs", "argument checks"], raising=False)
    subject = Subject(Settings())
    assert subject.impl is mindspeed_npu
    with pytest.raises(Mismatch, match="accepted"):
        assert_same_error(subject, "master", lambda package: package.split_master(torch.ones(1)))


@pytest.mark.parametrize("declared", ["empty inputs", ["empty input"], [("odd", "matmul", len)], [("odd", "swiglu")]])
def test_a_declaration_that_would_be_ignored_is_refused(declared):
    with pytest.raises(ValueError, match="UNSUPPORTED"):
        rules_of(SimpleNamespace(UNSUPPORTED=declared))
