"""`python -m benchmarks` from end to end. No test here looks at a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import cli, machine, results
from benchmarks.results import GATHERED, PEAK, TIME
from benchmarks.rows import ROWS
from conformance.run.devices import Device
from tests.released.keys import assert_keeps_keys

ROOT = Path(__file__).parents[2]
CARD_ROWS = [f"card-{name}" for name in ("codec", "activations", "adamw", "moe", "norm-linear", "step")]


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--size", "tiny", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)


def test_every_row_runs_and_leaves_its_figures(tmp_path):
    for peer in ("matplotlib", "transformers", "zipnn", "zstandard"):
        if not cli.find_spec(peer):
            pytest.skip(f"{peer} is not installed")
    done = run("--out", tmp_path, "--only", *ROWS)
    assert done.returncode == 0, done.stderr
    found = {result.row: result for result in results.load(tmp_path / "results.json")}
    assert list(found) == list(ROWS)
    assert_keeps_keys(json.loads((tmp_path / "results.json").read_text()), "benchmarks.json")
    page = (tmp_path / "results.md").read_text()
    for name, result in found.items():
        assert ROWS[name].title in page
        assert ROWS[name].title in done.stdout
        assert TIME in {figure.quantity for figure in result.figures}
        assert all(figure.at_most is None for figure in result.figures), "targets are for the full size"
    assert [figure.ratio for figure in found["param-sync"].figures if figure.quantity == GATHERED] == [0.5]
    assert len([figure for figure in found["shares"].figures if figure.quantity == PEAK]) == 5
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.emulator
def test_the_emulator_gives_counts_and_no_times(tmp_path):
    done = run("--out", tmp_path, "--device", "npu")
    assert done.returncode == 0, done.stderr
    (step,) = results.load(tmp_path / "results.json")
    assert step.setting.device == "npu (emulated)"
    assert {figure.quantity for figure in step.figures} == {results.LAUNCHES, results.SYNCS, PEAK}
    assert all(figure.ratio for figure in step.figures)


@pytest.mark.emulator
def test_the_rows_for_a_card_keep_their_tensors_on_it(tmp_path):
    done = run("--out", tmp_path, "--device", "npu", "--only", *CARD_ROWS)
    assert done.returncode == 0, done.stderr
    assert [result.row for result in results.load(tmp_path / "results.json") if result.figures] == CARD_ROWS


@pytest.fixture
def workers(monkeypatch):
    """Stands in for the measuring processes: lists what each was given. The row "adamw" fails."""
    pytest.importorskip("matplotlib")
    calls = []

    def worker(command, environment):
        request = json.loads(command[-2])
        calls.append((request, environment))
        (row,) = request["rows"]
        if row == "adamw":
            return 1
        figure = results.Figure("a case", TIME, {"ours": [1.0], "peer": [2.0]}, "ours", ["peer"])
        setting = results.Setting("cpu", "a processor", request["threads"], request["size"])
        results.save(Path(command[-1]), [results.RowResult(row, setting, request["command"], {}, [figure])])
        return 0

    monkeypatch.setattr(cli, "run_to_end", worker)
    return calls


def test_each_row_gets_a_process_that_keeps_freed_pages(tmp_path, workers):
    assert cli.main(["--out", str(tmp_path), "--only", "step", "experts", "--rounds", "3"]) == 0
    assert [request["rows"] for request, _ in workers] == [["experts"], ["step"]]
    for request, environment in workers:
        assert request["command"] == "python -m benchmarks --only step experts --rounds 3"
        assert (environment["MALLOC_MMAP_MAX_"], environment["OMP_NUM_THREADS"]) == ("0", "1")
        assert int(environment["MALLOC_TRIM_THRESHOLD_"]) >= 2**35


def test_a_card_gets_its_own_rows_by_default_and_the_cpu_none_of_them(tmp_path, workers, monkeypatch):
    monkeypatch.setattr(cli, "find_spec", bool)
    monkeypatch.setattr(cli, "find_device", Device)
    cli.main(["--out", str(tmp_path), "--device", "cuda"])
    assert [request["rows"] for request, _ in workers] == [[row] for row in CARD_ROWS]
    assert not set(CARD_ROWS) & set(cli._chosen_rows(cli._parser().parse_args([]), Device()))


def test_runs_add_up_and_a_failed_row_loses_no_other(tmp_path, workers, capsys):
    assert cli.main(["--out", str(tmp_path), "--only", "step"]) == 0
    assert cli.main(["--out", str(tmp_path), "--only", "adamw", "--only", "experts"]) == 1
    assert "Not measured: adamw" in capsys.readouterr().err
    assert [result.row for result in results.load(tmp_path / "results.json")] == ["step", "experts"]

    page = tmp_path / "manual.md"
    page.write_text("before\n<!-- begin figures -->\nold\n<!-- end figures -->\nafter\n")
    assert cli.main(["--out", str(tmp_path), "--page", str(page)]) == 0
    text = page.read_text()
    assert text.startswith("before\n")
    assert text.endswith("<!-- end figures -->\nafter\n")
    assert "old" not in text
    assert text.index("### grouped_mlp") < text.index("### A whole Megatron step")
    assert "(manual.png)" in text
    assert (tmp_path / "manual.png").exists()

    page.write_text("no marks")
    assert cli.main(["--out", str(tmp_path), "--page", str(page)]) == 2
    assert page.read_text() == "no marks"


def test_a_missing_peer_is_named_before_anything_runs(tmp_path, workers, monkeypatch, capsys):
    monkeypatch.setattr(cli, "find_spec", lambda module: module != "zipnn")
    assert cli.main(["--out", str(tmp_path)]) == 2
    assert "the row codec needs zipnn: run pip install '.[benchmarks]'" in capsys.readouterr().err
    assert not workers


@pytest.mark.parametrize("text", ["", "[]", '{"format": "mindspeed-benchmarks", "version": 2, "rows": []}'])
def test_a_foreign_file_of_results_is_left_alone(tmp_path, workers, capsys, text):
    (tmp_path / "results.json").write_text(text)
    assert cli.main(["--out", str(tmp_path), "--only", "experts"]) == 2
    assert "is not mindspeed-benchmarks version 1" in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == text
    assert not workers


def test_more_threads_than_cpus_are_refused(tmp_path, workers, capsys):
    assert sorted(machine.usable_cores()) == sorted(os.sched_getaffinity(0))
    assert cli.main(["--out", str(tmp_path), "--threads", str(os.cpu_count() + 1)]) == 2
    assert "--threads" in capsys.readouterr().err
    assert not workers
