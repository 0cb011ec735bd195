"""Each flag is accounted for."""

import random
import shlex
from pathlib import Path

import pytest

from conformance.job.errors import JobError
from conformance.job.plan import blank_report, make_plan, read_job
from conformance.run.settings import Settings

SCRIPT = Path(__file__).parent / "scripts" / "moe_256.sh"
SIZES = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --bf16 --recompute-norm"


def read(text, world_size=None):
    return read_job(shlex.split(text), world_size, {})


def report_of(text, world_size=None):
    job, flags = read(text, world_size)
    return blank_report(job, flags, make_plan(job, 8), Settings())


@pytest.fixture
def saved(tmp_path):
    def save(content, name="job.sh"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return shlex.quote(f"@{tmp_path / name}")

    return save


def test_a_launch_script_gives_its_job_and_world_size():
    job, flags = read(shlex.quote(f"@{SCRIPT}"))
    assert (job.world_size, job.tp, job.pp, job.ep, job.dp, job.expert_dp) == (256, 2, 4, 8, 32, 4)
    assert (job.layers, job.hidden, job.ffn, job.query_groups, job.experts, job.top_k) == (32, 4096, 14336, 8, 64, 4)
    assert job.moe_layers == (False,) * 2 + (True,) * 30
    assert job.options.compress_activation == "1-8,20"
    assert "moe_expert_capacity_factor" not in job.config
    assert not flags.not_modelled
    assert {"--data-path", "--save", "--lr"} < set(flags.passed_over)


def test_an_unresolved_value_is_named_until_it_is_given(saved):
    file = saved(
        f"torchrun --nproc_per_node $(nproc) a.py {SIZES} --tensor-model-parallel-size $(cat tp) --save $(pwd)"
    )
    with pytest.raises(JobError, match=r"--tensor-model-parallel-size cannot be resolved: it is \$\(cat tp\)"):
        read(file)
    with pytest.raises(JobError, match=r"--nproc-per-node is \$\(nproc\).*--world-size"):
        read(f"{file} --tensor-model-parallel-size 2")
    assert read(f"{file} --tensor-model-parallel-size 2", 8)[0].tp == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("--num-layers eight", "--num-layers must be a whole number"),
        ("--num-layers --bf16", "--num-layers needs one value"),
        ("--bf16 true", "--bf16 takes no value"),
        ("--num-experts 2 --moe-layer-freq 'exit()'", "--moe-layer-freq must be"),
        ("--num-experts 2 --moe-layer-freq '[1]*10**99'", "--moe-layer-freq must be"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, content, message):
    with pytest.raises(JobError, match=message):
        read(saved(content))


def test_a_damaged_script_gives_a_job_or_a_message(saved):
    draw, text, outcomes = random.Random(0), SCRIPT.read_text(encoding="utf-8"), set()
    for _ in range(200):
        at = draw.randrange(len(text))
        damage = draw.choice([*"\"'`$(){}[]\\#=|&;\n 0-é", "$(", "${", "$((", ""])
        try:
            outcomes.add(report_of(saved(text[:at] + damage + text[at + draw.choice([0, 1, 9]) :])).world_size > 0)
        except JobError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_no_flag_is_dropped_or_fatal():
    others = "--lr 1e-4 --wandb-new-thing x --tp-comm-overlap --use-sharp --num-distributed-optimizer-instances 1"
    harmless = report_of(f"{SIZES} {others}")
    assert not harmless.partial
    assert harmless.flags.passed_over == [word for word in others.split() if word[:2] == "--" and "sharp" not in word]

    changing = ["--qk-clip", "--brand-new", "--position-embedding-type"]
    assert report_of(f"{SIZES} --lr-of-experts 1").partial == ["--lr-of-experts"]
    report = report_of(f"{SIZES} {others} {changing[0]} {changing[1]} 1 2 {changing[2]} mrope")
    assert report.partial == changing
    assert [flag.flag for flag in report.flags.not_modelled] == ["--use-sharp", *changing]
    assert report.flags.modelled == [word for word in SIZES.split() if word.startswith("--")]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--reuse-fp32-params", "--reuse-fp32-param"),
        ("--moe-group-gemm", "--moe-grouped-gemm"),
        ("--tensor_model_parallel_size 2", "--tensor-model-parallel-size"),
        ("-swiglu", "--swiglu"),
        ("--normalization rmsnorm", "--normalization RMSNorm"),
        ("--log-intervall 5", "--log-interval"),
    ],
)
def test_a_near_miss_gets_a_suggestion(typed, meant):
    (flag,) = report_of(f"{SIZES} {typed}").flags.not_modelled
    assert (flag.suggestion, flag.changes_computation) == (meant, True)


def test_the_replay_command_describes_the_same_job_and_holds_no_path():
    text = f"{shlex.quote(f'@{SCRIPT}')} --num-layers 30 --moe-layer-freq 2 --num-layer-list 7,8,8,7 --save /private"
    replay = report_of(text).replay
    assert read(replay.partition(" -- ")[2], 256)[0] == read(text)[0]
    assert "/private" not in replay
