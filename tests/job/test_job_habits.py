"""What launch scripts for MindSpeed-LLM, and the people who keep them, commonly do."""

import pytest

from conformance.job.command import main
from conformance.job.errors import JobError
from conformance.job.plan import blank_report, make_plan, read_job
from conformance.job.text import describe_plan
from conformance.settings import Settings

SIZES = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --bf16"
TP = "--tensor-model-parallel-size"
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


@pytest.mark.parametrize(
    "router",
    [
        "--moe-router-topk 1 --moe-router-load-balancing-type softmax_topk",
        "--moe-router-enable-expert-bias --moe-router-score-function sqrtsoftplus",
    ],
)
def test_a_router_that_the_check_lacks_is_partial_and_not_impossible(read, router):
    _, flags = read(f"{SIZES} --num-experts 8 {router}")
    assert [flag.changes_computation for flag in flags.not_modelled.values()] == [True]


def test_a_comment_between_quotes_is_left_out_with_a_warning_before_training(read):
    job, flags = read(f'ARGS="\n  {SIZES} \\\n  # --swiglu \\\n  {TP} 2  # was 4\n  --squared-relu"\n{LAUNCH} $ARGS')
    assert (job.tp, job.activation) == (2, "squared_relu")
    assert "--swiglu" not in flags.modelled
    plan = describe_plan(blank_report(job, flags, make_plan(job, 8), Settings()))
    assert all(f"line {line}: what follows #" in " ".join(plan.split()) for line in (3, 4))


@pytest.mark.parametrize(
    "text",
    [
        f"{LAUNCH} {SIZES} \\\n  `# parallelism` \\\n  {TP} 2",
        f'{LAUNCH} {SIZES} \\\n  --wandb-exp-name "run #3" {TP} 2',
        f"{SIZES} \\\n{TP} 2 \\\n2>&1 | tee log.txt",
        f"{SIZES}\n--moe-layer-freq ([0]*2+[1]*6)\n{TP} 2 > log.txt &",
    ],
)
def test_other_ways_to_write_the_same_job(read, text):
    job, flags = read(text)
    assert (job.tp, job.layers) == (2, 8)
    assert not flags.not_modelled


def test_an_open_quote_in_a_file_of_flags_is_found_by_its_line(read):
    with pytest.raises(JobError, match="line 2: check the quotes"):
        read(f"{SIZES}\n--wandb-exp-name bob's\n{TP} 2\n")


@pytest.mark.parametrize(
    "command",
    [
        "mpirun -np 32 python pretrain_gpt.py",
        "srun --ntasks=32 python -u pretrain_gpt.py",
        "srun -N 4 --ntasks-per-node 8 python pretrain_gpt.py",
        "srun -n 4 torchrun --nnodes 4 --nproc-per-node 8 pretrain_gpt.py",
        "torchrun --nnodes 32 pretrain_gpt.py",
        "python pretrain_gpt.py --world-size 32",
    ],
)
def test_each_launcher_gives_the_world_size(read, command):
    job, flags = read(f"{command} {SIZES}")
    assert job.world_size == 32
    assert not flags.not_modelled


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
