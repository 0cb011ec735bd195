"""Flags are read as people save and type them, and each one is accounted for."""

import codecs
import random
import shlex
from pathlib import Path

import pytest

from conformance.job import unmodelled
from conformance.job.catalog import MODELLED
from conformance.job.errors import JobError
from conformance.job.plan import blank_report, make_plan, read_job
from conformance.settings import Settings

SCRIPT = Path(__file__).parent / "scripts" / "moe_256.sh"
SIZES = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --bf16"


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
    assert list(flags.not_modelled) == ["--tp-comm-overlap"]
    assert {"--data-path", "--save", "--lr"} < set(flags.passed_over)


SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "GBK": lambda text: text.encode("gbk"),
    "spaces at line ends": lambda text: text.replace("\n", " \t\n"),
    "no last newline": str.rstrip,
    "no-break spaces": lambda text: text.replace("    ", "\u00a0" * 4),
    "tabs": lambda text: text.replace("    ", "\t"),
    "comment inside the command": lambda text: text.replace(
        "    --weight-decay", "    # --fp16 \\\n    --weight-decay"
    ),
    "empty line inside the command": lambda text: text.replace("    --pipeline-model", "\n    --pipeline-model"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_how_a_script_is_saved_changes_nothing(saved, form):
    text = SCRIPT.read_text(encoding="utf-8")
    assert read(saved(SAVED_AS[form](text)))[0] == read(saved(text))[0]


@pytest.mark.parametrize(
    "text",
    [
        "--num-layers 8\n--hidden-size=512 # wide enough, isn't it\n\n'--num-attention-heads' \"8\" --bf16",
        "# flags\n--num-layers\n8\n--hidden-size\n512\n--num-attention-heads\n8\n--bf16\n",
        "--num-layers 8 \\\n  --hidden-size 512 \\\n  # --fp16 \\\n  --num-attention-heads 8 --bf16 \\\n",
        "L=8\n--num-layers=$L\n--hidden-size 512\n--num-attention-heads $L --bf16",
        SIZES.replace("--", "\u2013"),
        f"pretrain_gpt.py {SIZES}",
        f"python -u -m training.pretrain {SIZES} > log &",
        f'ENTRY=$(which train); nohup torchrun --standalone "$ENTRY" {SIZES}',
        f'srun -N 2 bash -c "python pretrain_gpt.py {SIZES}"',
        f'python convert.py --bf16\nARGS="{SIZES}"\necho $ARGS --fp16\npython pretrain_gpt.py $ARGS',
        f'export GPT_ARGS="{SIZES}"',
        f"if [ -f a ]; then python a.py {SIZES}; else python a.py {SIZES} | tee log; fi",
    ],
)
def test_forms_of_a_file(saved, text):
    job, flags = read(saved(text))
    assert job == read(SIZES)[0]
    assert not flags.not_modelled


@pytest.mark.parametrize(
    ("launcher", "world_size"),
    [
        ("torchrun --nproc_per_node 8 --nnodes 4 --master_port 1 pretrain_gpt.py", 32),
        ("A=1 torchrun --nproc-per-node=4 pretrain_gpt.py", 4),
        ("python -m torch.distributed.launch --nnodes=3 --nproc_per_node=2 x/pretrain_gpt.py", 6),
        ("deepspeed --num_gpus 8 --num_nodes 2 pretrain_gpt.py", 16),
        ("msrun --worker_num 64 --local_worker_num 8 pretrain_gpt.py", 64),
        ("python pretrain_gpt.py", 1),
    ],
)
def test_the_launcher_gives_the_world_size(saved, launcher, world_size):
    for form in (f"{launcher} {SIZES}", shlex.quote(f"{launcher} {SIZES}"), saved(f"{launcher} {SIZES}")):
        job, flags = read(form)
        assert (job.world_size, flags.not_modelled) == (world_size, {})
        assert read(form, 128)[0].world_size == 128


def test_sourced_files_are_read(saved):
    saved("TP=4", "sizes.sh")
    script = f'source "$(dirname "$0")/sizes.sh"\nWORLD_SIZE=16\npython a.py {SIZES} --tensor-model-parallel-size $TP'
    job, _ = read(saved(script))
    assert (job.tp, job.world_size) == (4, 16)


def test_an_unresolved_value_is_named_until_it_is_given(saved):
    file = saved(f"torchrun --nproc_per_node $(nproc) a.py {SIZES} --tensor-model-parallel-size $TP --save $(pwd)")
    with pytest.raises(JobError, match=r"--tensor-model-parallel-size cannot be resolved: it is \$TP"):
        read(file)
    with pytest.raises(JobError, match=r"--nproc-per-node is \$\(nproc\).*--world-size"):
        read(f"{file} --tensor-model-parallel-size 2")
    assert read(f"{file} --tensor-model-parallel-size 2", 8)[0].tp == 2


def test_flags_that_may_be_hidden_make_the_verdict_partial(saved):
    assert report_of(saved(f"python a.py {SIZES} $(cat more) --save $DIR")).partial == ["$(cat more)"]
    assert report_of(saved(f"source absent.sh; python a.py {SIZES} --save $DIR $MORE")).partial == ["$MORE"]
    unset = report_of(saved(f"python a.py {SIZES} $MORE"))
    assert not unset.partial
    assert any("$MORE" in note for note in unset.notes)


def test_flags_cut_off_from_the_command_are_reported(saved):
    _, flags = read(saved(f"python a.py {SIZES} \\\n  # --fp16 \\\n  --swiglu\n"), 1)
    assert "line 3" in flags.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no command"),
        ('A=1\nB="--num-layers 8\n', "line 2"),
        (b"\x7fELF\0\0\0\1", "binary"),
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


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(JobError, match=r"cannot read .*absent\.sh"):
        read(shlex.quote(f"@{tmp_path}/absent.sh"))


def test_no_flag_is_dropped_or_fatal():
    others = "--lr 1e-4 --wandb-new-thing x --tp-comm-overlap --mtp-num-layers 0"
    harmless = report_of(f"{SIZES} {others}")
    assert not harmless.partial
    assert harmless.flags.passed_over == ["--lr", "--wandb-new-thing", "--mtp-num-layers"]

    changing = ["--multi-latent-attention", "--brand-new", "--position-embedding-type", "--context-parallel-size"]
    report = report_of(f"{SIZES} {others} {changing[0]} {changing[1]} 1 2 {changing[2]} alibi {changing[3]} 2")
    assert report.partial == changing
    assert [flag.flag for flag in report.flags.not_modelled] == ["--tp-comm-overlap", *changing]
    assert report.flags.modelled == [word for word in SIZES.split() if word.startswith("--")]


@pytest.mark.parametrize(
    ("typed", "meant", "is_partial"),
    [
        ("--reuse-fp32-params", "--reuse-fp32-param", True),
        ("--moe-group-gemm", "--moe-grouped-gemm", True),
        ("--tensor_model_parallel_size 2", "--tensor-model-parallel-size", True),
        ("-swiglu", "--swiglu", True),
        ("--normalization rmsnorm", "--normalization RMSNorm", True),
        ("--log-intervall 5", "--log-interval", False),
    ],
)
def test_a_near_miss_gets_a_suggestion(typed, meant, is_partial):
    (flag,) = report_of(f"{SIZES} {typed}").flags.not_modelled
    assert (flag.suggestion, flag.changes_computation) == (meant, is_partial)


def test_each_known_flag_is_in_one_table():
    known = [*unmodelled.PASSED_SWITCHES, *unmodelled.PASSED_WITH_VALUES, *unmodelled.NOT_MODELLED]
    known += [name for name, flag in MODELLED.items() if not flag.target.startswith("options.")]
    assert len(known) == len(set(known))


def test_the_replay_command_describes_the_same_job_and_holds_no_path():
    text = f"{shlex.quote(f'@{SCRIPT}')} --num-layers 30 --moe-layer-freq 2 --num-layer-list 7,8,8,7 --save /private"
    replay = report_of(text).replay
    assert read(replay.partition(" -- ")[2], 256)[0] == read(text)[0]
    assert "/private" not in replay


def test_a_flag_that_the_adaptor_refuses_is_named_though_the_check_passes_over_it():
    _, flags = read(f"{SIZES} --optimization-level 2")
    assert any("will not start with --optimization-level" in note for note in flags.notes)
