"""`mindspeed-verify replay`, and the files that it must read or refuse."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from conformance.cli import main
from conformance.emulator.chips import CHIP_VARIABLE
from conformance.live.case import Case
from conformance.live.replay import judge_recorded, judge_replayed

# These must stay readable, so they are never replaced. The experts' matmul had lost its last row.
VERSION_1 = Path(__file__).parent / "version-1"
EXPERTS = VERSION_1 / "grouped_mlp.safetensors"


@pytest.fixture
def replay(monkeypatch, tmp_path, capsys):
    """Runs the command in the test's own folder, and returns its status and all that it printed."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(["replay", *map(str, arguments)]), "".join(capsys.readouterr()))


@pytest.mark.parametrize("path", sorted(VERSION_1.iterdir()), ids=lambda path: path.stem)
def test_version_1_files_stay_readable(subject, path):
    case = Case.read(path)
    assert case.operator == path.stem
    assert bool(judge_recorded(case).mismatches) == (case.operator in ("grouped_mlp", "replicas"))
    if case.operator != "sync_params":
        assert judge_replayed(subject, case).mismatches == []


def test_a_wrong_implementation_exits_1(replay, tmp_path):
    source = """
import mindspeed_ref, torch

def grouped_mlp(*args, **kwargs):
    output = mindspeed_ref.grouped_mlp(*args, **kwargs)
    return torch.cat([output[:-1], 0 * output[-1:]])
"""
    (tmp_path / "mine.py").write_text(source)
    status, output = replay(EXPERTS, "--device", "cpu", "--impl", "mine")
    assert status == 1, output
    assert "as recorded on cpu: MISMATCH\n  fc1.forward" in output
    assert "mine on cpu: MISMATCH\n  output" in output


def test_a_case_of_several_ranks_is_replayed_on_several_and_exits_0(replay):
    status, output = replay(VERSION_1 / "sync_params.safetensors", "--device", "cpu")
    assert status == 0, output
    assert "mindspeed_npu on cpu: conforms (identical bits)" in output


@pytest.mark.emulator
def test_a_case_from_the_cpu_is_replayed_on_the_emulator_and_labelled(request, tmp_path):
    # As from a shell, where the emulator is not on yet.
    environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath), CHIP_VARIABLE: "", "LD_PRELOAD": ""}
    command = [sys.executable, "-m", "conformance", "replay", EXPERTS, "--device", "npu"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=600)
    assert "grouped_mlp from rank 0, step 1, Net.experts\nas recorded on cpu: MISMATCH" in output
    assert "mindspeed_npu on npu (emulated): conforms (worst error / bound" in output


def test_a_crash_gets_a_verdict(replay, tmp_path):
    (tmp_path / "crashing.py").write_text("import os\ndef grouped_mlp(*args, **kwargs): os._exit(9)")
    with mock.patch("conformance.live.command.absent_names", return_value=[]):
        status, output = replay(EXPERTS, "--device", "cpu", "--impl", "crashing")
    assert status == 1
    assert "crashing on cpu: MISMATCH\n  --- rank 0 of 1" in output


def test_diverged_replicas_stay_diverged(replay):
    status, output = replay(VERSION_1 / "replicas.safetensors", "--device", "cpu")
    assert status == 1
    assert "against those of rank 1" in output


def with_metadata(**changes):
    def write(path):
        with safe_open(EXPERTS, "pt") as file:
            save_file(load_file(EXPERTS), path, {**file.metadata(), **changes})

    return write


def with_fields(**changes):
    return lambda path: path.write_bytes(replace(Case.read(EXPERTS), **changes).to_bytes())


def edited(operator, tensors=(), **settings):
    def write(path):
        case = Case.read(VERSION_1 / f"{operator}.safetensors")
        case.settings.update(settings)
        case.tensors.update(tensors)
        path.write_bytes(case.to_bytes())

    return write


def flip_a_bit(path):
    data = bytearray(EXPERTS.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


BAD_FILES = {
    "absent": (lambda path: None, "there is no such file"),
    "folder": (Path.mkdir, "it is a folder"),
    "empty": (Path.touch, "is no safetensors file"),
    "pickle": (lambda path: torch.save({"x": torch.ones(1)}, path), "is no safetensors file"),
    "cut short": (lambda path: path.write_bytes(EXPERTS.read_bytes()[:-10]), "it is damaged"),
    "a flipped bit": (flip_a_bit, "do not match its checksum"),
    "edited settings": (with_metadata(case="{}"), "do not match its checksum"),
    "a model's weights": (lambda path: save_file({"x": torch.ones(1)}, path), "not one that conformance.watch saved"),
    "future version": (with_metadata(version="2"), "format version '2', and this release reads version 1"),
    "future operator": (with_fields(operator="attention"), "'attention', is unknown to this release"),
    "no description": (with_fields(settings=None), "is not that of a case"),
    "no tensors": (with_fields(tensors={}), "does not hold a grouped_mlp case"),
    "nothing to compare": (with_fields(operator="replicas", tensors={}), "nothing to judge"),
    "huge tensor": (edited("compress", shape=[1 << 20, 1 << 30]), "GiB of memory"),
    "huge master": (edited("MasterAdamW", count=1 << 50), "GiB of memory"),
    "huge experts": (edited("grouped_mlp", w2_shape=[1 << 40, 40, 48]), "GiB of memory"),
    "huge linear map": (edited("norm_linear", outputs=1 << 50), "GiB of memory"),
    "negative size": (edited("compress", shape=[-1, 1 << 50]), "shape must hold whole numbers"),
    "huge window": (edited("compress", windows=[[0, 1 << 50]]), "windows are larger than a sample"),
    "many projections": (edited("grouped_mlp", w1_shape=[5, 48, 4000]), "w1_shape does not fit"),
    "many columns": (edited("norm", input_columns=[0] * 1000), "input_columns is larger than a sample"),
    "many rows": (edited("norm", {"x": torch.ones(1000, 1)}), "x is larger than a sample"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_exits_2_and_says_why(tmp_path, capsys, kind):
    write, cause = BAD_FILES[kind]
    write(path := tmp_path / "case.safetensors")
    assert main(["replay", str(path)]) == 2
    error = capsys.readouterr().err
    assert error.startswith(f"mindspeed-verify replay: {path}: ")
    assert cause in error


def test_a_call_that_is_too_large_for_this_machine_still_shows_its_recorded_verdict(replay):
    with mock.patch("conformance.live.limits.available_bytes", return_value=1000):
        status, output = replay(EXPERTS, "--device", "cpu")
    assert status == 2
    assert "as recorded on cpu: MISMATCH" in output
    assert "GiB of memory" in output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--impl", "no_such_module"], "No module named 'no_such_module'"),
        (["--impl", "json"], "--impl json lacks grouped_mlp"),
        (["--require-hardware"], "--require-hardware"),
    ],
)
def test_bad_usage_exits_2_and_says_why(replay, options, cause):
    status, output = replay(EXPERTS, "--device", "cpu", *options)
    assert status == 2
    assert cause in output
