"""Launchers, files of flags, placeholders, and scripts as editors save them."""

import codecs
import random
import shlex
from pathlib import Path

import pytest

from conformance.job.errors import JobError
from conformance.job.launch import read_launch
from conformance.job.shell.unresolved import shown
from tests.job.bash_oracle import doubts

SCRIPT = (Path(__file__).parent / "scripts" / "moe_256.sh").read_text(encoding="utf-8")
SIZES = "--num-layers 8 --hidden-size 512 --bf16"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read_file(content, *more):
        Path("job.sh").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_launch(["@job.sh", *more], {})

    return read_file


@pytest.mark.parametrize(
    ("launcher", "world_size"),
    [
        ("torchrun --nproc_per_node 8 --nnodes 4 --master_port 1 pretrain_gpt.py", 32),
        ("torchrun --nnodes 32 pretrain_gpt.py", 32),
        ("A=1 torchrun --nproc-per-node=4 pretrain_gpt.py", 4),
        ("python -m torch.distributed.launch --nnodes=3 --nproc_per_node=2 x/pretrain_gpt.py", 6),
        ("deepspeed --num_gpus 8 --num_nodes 2 pretrain_gpt.py", 16),
        ("msrun --worker_num 64 --local_worker_num 8 pretrain_gpt.py", 64),
        ("mpirun -np 32 python pretrain_gpt.py", 32),
        ("srun --ntasks=32 python -u pretrain_gpt.py", 32),
        ("srun -N 4 --ntasks-per-node 8 python pretrain_gpt.py", 32),
        ("srun -n 4 torchrun --nnodes 4 --nproc-per-node 8 pretrain_gpt.py", 32),
        ("python pretrain_gpt.py", None),
    ],
)
def test_the_launcher_gives_the_world_size(read, launcher, world_size):
    command = f"{launcher} {SIZES}"
    for launch in (read(command), read_launch(shlex.split(command), {}), read_launch([command], {})):
        assert (launch.words, launch.program, launch.world_size()) == (SIZES.split(), launcher.split()[-1], world_size)
        assert not launch.unresolved


def test_other_sources_of_the_world_size(read):
    assert read(f"WORLD_SIZE=16; python -u -m training.pretrain {SIZES}").world_size() == 16
    assert read(f'srun -n 4 bash -c "python a.py {SIZES}"').world_size() == 4
    with pytest.raises(JobError, match=r"--nproc-per-node is \$\(nproc\).*line 1.*--world-size"):
        read(f"torchrun --nproc_per_node $(nproc) a.py {SIZES}").world_size()


def test_words_on_the_command_line_are_taken_as_they_are():
    words = ["--save", " a $B ", "\u2013bf16", "\\", "", "--moe-layer-freq", "[0]*3"]
    assert read_launch(["torchrun", "pretrain_gpt.py", *words], {"B": "1"}).words == words


@pytest.mark.parametrize(
    "text",
    [
        "--num-layers 8\n--hidden-size 512 # wide enough, isn't it\n\n'--bf16' --x ([0]*2+[1]*6)",
        "# flags\n--num-layers\n8\n--hidden-size\n512\n--bf16\n--x\n([0]*2+[1]*6)\n",
        '--num-layers 8 \\\n  --hidden-size 512 \\\n  # --fp16 \\\n  --bf16 --x "([0]*2+[1]*6)" \\\n',
    ],
)
def test_a_file_of_flags_reads_the_same_with_crlf_or_a_byte_order_mark(read, text):
    for content in (text, text.replace("\n", "\r\n"), codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()):
        assert read(content, "--y").words == [*SIZES.split(), "--x", "([0]*2+[1]*6)", "--y"]


@pytest.mark.parametrize(
    "content",
    [SCRIPT.encode("gbk"), SCRIPT.rstrip(), SCRIPT.replace("    ", "\t")],
    ids=["comments in GBK", "no last newline", "tabs"],
)
def test_what_bash_does_not_mind_changes_nothing(read, content):
    assert read(content).words == read(SCRIPT).words


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SCRIPT.replace("\n", "\r\n"), "line 1: .*CRLF"),
        (codecs.BOM_UTF8 + SCRIPT.encode(), "line 1: .*byte-order mark"),
        (SCRIPT.encode("utf-16"), "UTF-16"),
        (SIZES.encode("utf-16"), "UTF-16"),
        (SCRIPT.replace("    --weight-decay", "    # --fp16 \\\n    --weight-decay"), "runs --weight-decay"),
        (SCRIPT.replace("    --pipeline-model", "\n    --pipeline-model"), "runs --pipeline-model"),
        (f"{SIZES}\n--wandb-exp-name bob's\n--swiglu\n", "line 2: .*check the quotes"),
        (f"{SIZES} \\ \n--swiglu\n", "line 1: .*a space follows"),
        (f'GPT_ARGS="{SIZES}"', "no command"),
        ("", "no command"),
        ("#" * 300_000, "above 256 KB"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(JobError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(JobError, match=r"cannot read .*absent\.sh"):
        read_launch([f"@{tmp_path}/absent.sh"], {})


def test_placeholders_get_a_note_and_change_nothing_else(read):
    launch = read(
        "MASTER_ADDR=<address>\nDATA=<path and prefix>_text # yours\nsort <in 2>errors\n"
        f"torchrun --nnodes 2 --master_addr $MASTER_ADDR --node_rank <rank of node 1> \\\n"
        f" a.py {SIZES} --data-path $DATA"
    )
    assert [shown(word) for word in launch.words] == [*SIZES.split(), "--data-path", "<path and prefix>_text"]
    assert (launch.world_size(), launch.unresolved) == (2, [])
    assert [note.partition(":")[0] for note in launch.notes] == [f"job.sh, line {line}" for line in (1, 2, 4)]


def test_an_unknown_address_or_rank_is_no_doubt(read):
    launch = read(f"A=$(hostname -I); torchrun --master_addr $A --node_rank=${{A##*.}} --nnodes 2 a.py {SIZES}")
    assert (doubts(launch), launch.world_size()) == ([], 2)


def test_only_canns_set_env_is_passed_over(read):
    for folder in ("ascend-toolkit", "latest"):
        Path(folder).mkdir()
        Path(folder, "set_env.sh").write_text("TP=4\n")
    assert read("TP=1; source ./ascend-toolkit/set_env.sh; python a.py --bf16 $TP").words == ["--bf16", "1"]
    assert read("TP=1; source ./latest/set_env.sh; python a.py --bf16 $TP").words == ["--bf16", "4"]
    assert doubts(read("TP=1; source ./absent/set_env.sh; python a.py --bf16 $TP"))


def test_a_damaged_script_gives_words_or_a_message(read):
    draw, outcomes = random.Random(0), set()
    for _ in range(100):
        at = draw.randrange(len(SCRIPT))
        damage = draw.choice([*"\"'`$(){}[]\\#=|&;<\n 0-é", "$(", "${", "$((", ""])
        try:
            outcomes.add(bool(read(SCRIPT[:at] + damage + SCRIPT[at + draw.choice([0, 1, 9]) :]).words))
        except JobError:
            outcomes.add(False)
    assert outcomes == {True, False}
