"""The command as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.job.command import main

ROOT = Path(__file__).parents[2]


def run(*arguments, python=()):
    command = [sys.executable, *python, "-m", "conformance", "job", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT)


def test_an_impossible_job_exits_2_before_megatron_is_imported():
    done = run("--", "--num-experts", 6, "--expert-model-parallel-size", 4, python=("-X", "importtime"))
    assert done.returncode == 2
    assert "--num-experts 6 is not a multiple of --expert-model-parallel-size 4" in done.stderr
    assert "megatron" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_megatron_flags_before_the_dashes_are_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--num-layers", "4"])
    assert "go after --" in capsys.readouterr().err


@pytest.mark.depth("default")
def test_a_launch_script_gets_a_verdict_and_reports(tmp_path):
    (tmp_path / "launch.sh").write_text(
        'TP=8\nARGS="--num-layers 40 --hidden-size 5120 --num-attention-heads 40 --seq-length 4096 --bf16"\n'
        'ARGS+=" --position-embedding-type rope --rotary-base 500000"\n'
        "torchrun --nproc_per_node $TP pretrain_gpt.py $ARGS --tensor-model-parallel-size $TP --ckpt-format torch \\\n"
        "  --recompute-activation-function --qk-clip --recompute-norms --lr 1e-4 --load your weights\n"
    )
    reports = ("--json", tmp_path / "job.json", "--html", tmp_path / "job.html")
    done = run("--device", "cpu", "--max-ranks", 2, *reports, "--", f"@{tmp_path}/launch.sh")
    assert done.returncode == 3, done.stdout + done.stderr
    for expected in ("Did you mean --recompute-norm?", "5120", "estimated at full size", "identical bits"):
        assert expected in done.stdout
    assert done.stdout.count("your weights") == 1
    assert "partial" in done.stdout.splitlines()[-1]
    document = json.loads((tmp_path / "job.json").read_text())
    assert (document["verdict"], document["world_size"], document["device"]) == ("partial", 8, "cpu")
    assert "--qk-clip" in (tmp_path / "job.html").read_text()
