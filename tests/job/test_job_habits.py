"""What launch scripts for MindSpeed-LLM, and the people who keep them, commonly do."""

import pytest

from conformance.job.command import main
from conformance.job.plan import read_job

SIZES = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --bf16"
LAUNCH = "torchrun --nproc_per_node 8 pretrain_gpt.py"


@pytest.fixture
def read(tmp_path):
    def read_file(text):
        (tmp_path / "job.sh").write_text(text)
        return read_job([f"@{tmp_path}/job.sh"], None, {})

    return read_file


def test_minus_one_stands_for_every_layer_and_for_none(read):
    job, flags = read(f"{SIZES} --num-experts 8 --moe-layer-freq -1 --first-k-dense-replace -1")
    assert all(job.moe_layers)
    assert not flags.not_modelled


def test_a_router_that_we_lack_is_partial_and_not_impossible(read):
    _, flags = read(f"{SIZES} --num-experts 8 --moe-router-enable-expert-bias --moe-router-score-function sqrtsoftplus")
    assert [flag.changes_computation for flag in flags.not_modelled.values()] == [True]


def test_an_option_of_the_command_among_the_flags_is_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--", *SIZES.split(), "--html", "job.html"])
    assert "--html is an option of this command" in capsys.readouterr().err


def test_flags_for_data_and_checkpoints_leave_the_verdict_whole(read):
    _, flags = read(
        f"{SIZES} --load-checkpoint-loosely --non-persistent-save-interval 5 --fim-rate 0.5 --ckpt-formt torch"
    )
    assert flags.passed_over == ["--load-checkpoint-loosely", "--non-persistent-save-interval", "--fim-rate"]
    assert flags.not_modelled["--ckpt-formt"].suggestion == "--ckpt-format"


def test_expert_flags_in_a_dense_job_are_said_to_be_idle(read):
    _, flags = read(f"{LAUNCH} {SIZES} --moe-grouped-gemm")
    assert flags.notes == ["without --num-experts, these have no effect: --moe-grouped-gemm"]


def test_a_missing_megatron_is_named(monkeypatch, capsys):
    monkeypatch.setattr("conformance.job.command.find_spec", lambda _: None)
    assert main(["--", *SIZES.split()]) == 2
    assert "megatron-core" in capsys.readouterr().err
