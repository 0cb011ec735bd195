"""What `job --plan` says of a job's start is what Megatron's parser and its checks would say."""

import shlex

import pytest

from conformance.job.errors import ImpossibleJob
from conformance.job.plan import blank_report, make_plan, read_job
from conformance.job.text import describe_outcome, describe_plan
from conformance.run.settings import Settings

JOB = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --bf16 --fused-norm-linear"
FULL = "--recompute-granularity full --recompute-method block --recompute-num-layers 1"
UNEVEN = "--pipeline-model-parallel-size 4 --decoder-first-pipeline-num-layers"


def read(more):
    return read_job(shlex.split(f"{JOB} {more}"), None, {})


@pytest.fixture
def script(tmp_path, monkeypatch):
    def read_script(text):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "launch.sh").write_text(text)
        return read_job(["@launch.sh"], 8, {})

    return read_script


@pytest.mark.parametrize(
    ("refused", "taken"),
    [
        ("--train-iters 1e4", "--train-iters 10000"),
        ("--seed ''", "--seed -1"),
        ("--lr 1e-4,", "--lr 1e-4"),
        ("--rotary-base 1e6", "--rotary-base 1000000"),
        ("--lr-decay-style cos", "--lr-decay-style WSD"),
        ("--min-lr 1e-3 --lr 1e-4", "--min-lr 1e-4 --lr 1e-4"),
        ("--train-iters 9 --rampup-batch-size 8 8 99", "--train-samples 9 --rampup-batch-size 8 8 99"),
        ("--lr-warmup-fraction 0.1 --lr-warmup-iters 2", "--lr-warmup-fraction 0.1 --lr-warmup-iters 0"),
        ("--mock-data --data-path a", "--data-path 0.5 a 0.5 b"),
        ("--deterministic-mode --use-flash-attn", "--npu-deterministic --use-flash-attn"),
        ("--swiglu --squared-relu", "--squared-relu"),
        ("--no-position-embedding", "--no-position-embedding --use-rotary-position-embeddings"),
        (f"--recompute-activations {FULL}", FULL),
        (f"--moe-layer-recompute --num-experts 4 {FULL}", "--moe-layer-recompute --num-experts 4"),
        ("--distribute-saved-activations", f"--distribute-saved-activations {FULL} --tensor-model-parallel-size 2"),
        (f"--num-layers-per-virtual-pipeline-stage 1 {UNEVEN} 2", f"{UNEVEN} 2"),
        (
            f"--num-virtual-stages-per-pipeline-rank 2 {UNEVEN} 5",
            f"--num-virtual-stages-per-pipeline-rank 2 {UNEVEN} 2",
        ),
        ("--start-weight-decay 0", "--start-weight-decay 0 --end-weight-decay 1 --weight-decay-incr-style linear"),
        ("--attention-backend local", "--attention-backend flash"),
        ("--add-eos-token", "--add-eos-token a b"),
    ],
)
def test_what_megatron_refuses_does_not_start_and_its_neighbour_does(refused, taken):
    with pytest.raises(ImpossibleJob, match=refused.split()[0]):
        read(refused)
    assert not read(taken)[1].partial


def test_permute_fusion_conflicts_with_nothing():
    experts = "--num-experts 4 --disable-bias-linear --moe-grouped-gemm --moe-allgather-overlap-comm"
    assert not read(f"{experts} --moe-permute-fusion")[1].partial


def test_what_only_the_oldest_megatron_refuses_gets_a_note():
    assert ["0.12.1" in read(f"--num-experts 4 {more}")[1].notes[-1] for more in ("", "--disable-bias-linear")] == [
        True,
        False,
    ]


def test_flags_that_megatron_lets_win_do_so_in_any_order():
    job, _ = read(
        "--use-rotary-position-embeddings --position-embedding-type none "
        "--grad-reduce-in-bf16 --accumulate-allreduce-grads-in-fp32"
    )
    assert (job.gpt["position_embedding_type"], job.ddp["grad_reduce_in_fp32"]) == ("rope", False)


@pytest.mark.parametrize("program", ["pretrain_bert.py", "x/pretrain_mamba.py", "train_dpo.py", "evaluation.py"])
def test_a_program_for_another_model_or_loss_is_partial_by_name(script, program):
    assert script(f"python {program} {JOB}")[1].partial == [program]
    assert not script(f"python albert/world_predict.py {JOB}")[1].partial


def test_a_program_in_another_folder_is_read_for_its_options(script, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "train.py").write_text("enable(recompute_norm=True)")
    assert "--recompute-norm" in script(f"python src/train.py {JOB}")[1].partial[0]


def test_a_path_of_which_nothing_is_known_may_hold_flags(script):
    assert "line 1" in script(f"source absent.sh\npython a.py {JOB} --load $FROM")[1].partial[0]
    assert not script(f"python a.py {JOB} --save runs/$(date +%s)")[1].partial


def test_only_the_end_of_a_pipeline_is_its_output(script):
    _, flags = script(f"python a.py {JOB} --seed $(echo 2 + 3 | bc)")
    assert flags.partial == ["launch.sh, line 1: $(echo 2 + 3 | bc) cannot be resolved, and may change the flags"]


def test_each_placeholder_is_noted_once(script):
    job, flags = script(
        f"A='your master ip'\ntorchrun --master_addr $A --nnodes 1 a.py {JOB} --save <folder> "
        "--data-path path to corpus --tokenizer-type your tokenizer"
    )
    report = blank_report(job, flags, make_plan(job, 8), Settings())
    text = describe_plan(report) + describe_outcome(report, len(report.notes))
    assert [text.count(words) for words in ("your master ip", "<folder>", "path to corpus")] == [1, 1, 1]
    assert not report.partial
