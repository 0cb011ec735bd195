"""What `compare` makes of folders that are old, short, damaged or foreign."""

import json
import random
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn

from conformance.recording.writer import LENGTH, MAGIC
from tests.recording.runs import compare, model_of, record

NAME = "rank-0-of-1.fingerprints"
START = MAGIC + LENGTH.pack(1)
# `stored_run`, as version 1 wrote it. Never write it again: it holds the signs and the format.
STORED = Path(__file__).parent / "version-1"


def stored_run(folder, name="layer", scale=1.0):
    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
        for step in (1, 2):
            model((step * torch.arange(120.0)).sin().view(2, 3, 20)).square().mean().backward()
            optimizer.step()

    model = nn.Sequential()
    model.add_module(name, layer := nn.Linear(20, 6, bias=False))
    layer.weight.data = torch.arange(120.0).cos().view(6, 20)
    layer.register_forward_hook(lambda module, inputs, output: output * scale)
    return record(folder, model, loop)


def block(payload):
    packed = zlib.compress(payload)
    return LENGTH.pack(len(packed)) + packed


def blocks(data):
    at = len(START)
    while at < len(data):
        (length,) = LENGTH.unpack_from(data, at)
        yield zlib.decompress(data[at + 4 : at + 4 + length])
        at += 4 + length


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(STORED, tmp_path / "old")


def against(old, data, name=NAME):
    other = old.parent / "other"
    other.mkdir(exist_ok=True)
    (other / name).write_bytes(data)
    return compare(old, other)


def test_a_recording_of_version_1_meets_one_of_today(old, tmp_path):
    status, report = compare(old, stored_run(tmp_path / "new"))
    assert (status, report["steps"]) == (0, [1, 2])
    assert compare(old, stored_run(tmp_path / "wrong", scale=1.001))[1]["mismatch"]["module"] == "layer"


def test_a_file_may_end_anywhere(old):
    data = (old / NAME).read_bytes()
    outcomes = [against(old, data[:length]) for length in (*range(0, len(data), 97), len(data) - 1)]
    assert {(status, len(report.get("steps", ()))) for status, report in outcomes} == {(2, 0), (0, 1), (0, 2)}


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        (b"", "notes.txt", "holds no recording"),
        (b"PK\3\4", NAME, "is not a recording"),
        (MAGIC + LENGTH.pack(2), NAME, "format version 2"),
        (START, "rank-1-of-2.fingerprints", "lacks rank 0 of 2"),
        (START, "rank-1-of-1.fingerprints", "mixes"),
        (START + LENGTH.pack(2**31), NAME, "more than 64 MiB"),
        (START + block(bytes(2**26 + 1)), NAME, "more than 64 MiB"),
        (START + block(b"[" * 10**5), NAME, "is damaged"),
        (START + LENGTH.pack(4) + b"junk", NAME, "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_gets_no_verdict_and_its_cause(old, capsys, data, name, cause):
    status, report = against(old, data, name)
    assert (status, report["verdict"]) == (2, "not run")
    assert cause in capsys.readouterr().err


def test_any_value_in_any_field_gets_an_answer_and_no_traceback(old, capsys):
    def spoiled(value):
        if isinstance(value, dict | list) and value and rng.random() < 0.85:
            key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value[key] = spoiled(value[key])
            return value
        return rng.choice([None, -1, 0, 3, 2**62, 1e308, "", "x", [], [0], {}, True])

    rng, whole = random.Random(0), list(blocks((old / NAME).read_bytes()))
    for _ in range(200):
        payloads, index = list(whole), rng.randrange(3)
        facts, _, arrays = payloads[index].partition(b"\n")
        if arrays and rng.random() < 0.3:
            at = rng.randrange(min(len(arrays), 500))
            arrays = arrays[:at] + rng.randbytes(1) + arrays[at + 1 :]
        else:
            facts = json.dumps(spoiled(json.loads(facts))).encode()
        payloads[index] = facts + b"\n" + arrays
        against(old, START + b"".join(map(block, payloads)))
    assert "Traceback" not in capsys.readouterr().err


def test_nothing_in_common_is_no_verdict(old, tmp_path):
    def infer(model):
        with torch.no_grad():
            model(torch.zeros(1, 2, dtype=torch.int64))

    lost = stored_run(tmp_path / "lost", scale=torch.nan)
    cases = {
        "different models": (old, record(tmp_path / "foreign", model_of())),
        "only infers": (old, record(tmp_path / "inference", model_of(), infer)),
        "holds no step": (old, record(tmp_path / "idle", model_of(), steps=0)),
        "does not exist": (old, tmp_path / "absent"),
        "full of NaN or Inf, from layer on": (lost, lost),
    }
    for cause, folders in cases.items():
        status, report = compare(*folders, "--html", tmp_path / "page.html")
        assert status == 2
        assert cause in report["headline"]


def test_names_stay_text(tmp_path, capsys):
    name = "<script>\x1b[2J"
    runs = [stored_run(tmp_path / str(scale), name, scale) for scale in (1, 2)]
    assert compare(*runs, "--html", tmp_path / "page.html")[1]["mismatch"]["module"] == name
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page
    assert page.count("<svg") == 2
    assert 'class="mark"' in page
    assert "module <script>\\x1b[2J" in capsys.readouterr().out
