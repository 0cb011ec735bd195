"""`job --against` on a small MindSpeed and training loop of our own: the sound one conforms, and faults are named."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from conformance.job.against.judge import Outcome
from conformance.job.against.processes import Crash
from conformance.job.against.reading import read
from conformance.job.against.runner import Runner
from conformance.job.against.symptom import Symptom
from conformance.job.against.words import small_line, storing_state, without
from conformance.job.command import main
from conformance.job.plan import Plan, blank_report
from conformance.run.settings import Judged, Settings

JOB = """--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 2048 --bf16 --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --ckpt-format torch --weight-decay 0
    --use-fused-rmsnorm --reuse-fp32-param"""
SCRIPTS = Path(__file__).parents[1] / "job" / "scripts"


@pytest.fixture
def checkout(tmp_path):
    root = shutil.copytree(Path(__file__).parent / "loop", tmp_path / "checkout")
    (root / "megatron" / "core").symlink_to(Path(next(iter(find_spec("megatron").submodule_search_locations)), "core"))
    return root


def plant(checkout, *edits):
    path = checkout / "mindspeed" / "megatron_adaptor.py"
    for old, new in edits:
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))


def check(checkout, flags, world_size=1):
    report, page = checkout.parent / "job.json", checkout.parent / "job.html"
    options = f"--against {checkout} --megatron {checkout} --device cpu --world-size {world_size}"
    command = f"-m conformance job {options} --json {report} --html {page} -- {JOB} {flags}".split()
    environment = {name: value for name, value in os.environ.items() if "EMULAT" not in name}
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=400, env=environment)
    assert report.exists(), done.stderr
    return done, json.loads(report.read_text()), page.read_text()


def test_a_sound_mindspeed_conforms_and_its_ties_are_rounding(checkout):
    # Masters that lie on a tie are rare, so this one rounds away from zero whatever is within 16 fp32 units of one.
    plant(checkout, ("+ 0x8000", "+ 0x8010"))
    done, report, page = check(checkout, "--num-experts 8 --moe-router-topk 2", world_size=2)
    assert (done.returncode, report["verdict"], report["findings"]) == (0, "conforms", []), done.stdout
    (layout,) = report["layouts"]
    assert layout["resumed_after_step"] == 2
    assert 0 < layout["worst_share_of_bound"] <= 1
    assert layout["losses"]["job"] == pytest.approx(layout["losses"]["stock"], rel=1e-2)
    assert "weights differ from stock's in the last bits" in report["rounding"][0]
    for phase in ("skipped step", "resume", "start from weights alone", "checkpoint written without the features"):
        assert phase in done.stdout
    assert report["against"]["label"] in page
    assert not list(checkout.rglob("__pycache__"))


def test_each_of_several_faults_is_named_with_the_flag_that_avoids_it(checkout):
    plant(
        checkout,
        ("    return parser.parse_args()", "    args = parser.parse_args()\n    if args.compress_activation:\n"
         "        args.compress_activation.splat()\n    return args"),
        ("    hidden, _ = mlp.linear_fc1(x)\n", "    hidden, _ = mlp.linear_fc1(x)\n"
         "    hidden = hidden if mlp.training else hidden * 1.2\n"),
        ("    scale = x.float().square()", "    scale = x.detach().float().square()"),
        ("    return overflows  #", "    if overflows:\n        optimizer.float16_groups[0][0].data.neg_()\n"
         "    return overflows  #"),
        ("    inner(optimizer, state)\n", "    inner(optimizer, state)\n"
         "    for moments in optimizer.optimizer.state.values():\n        moments['exp_avg'].zero_()\n"),
    )  # fmt: skip
    done, report, page = check(checkout, "--compress-activation 0 --lean-mlp")
    assert (done.returncode, report["verdict"]) == (1, "fails"), done.stdout
    found = [(each["feature"], each["place"], each["avoided_by"]) for each in report["findings"]]
    assert found == [
        ("training", "step 0, rank 0, mindspeed/megatron_adaptor.py:21", "drop --compress-activation"),
        ("training", "step 1, rank 0, module decoder.final_layernorm, tensor gradient of the input",
         "drop --use-fused-rmsnorm"),
        ("evaluation", "step 3, rank 0, module decoder.layers.0.mlp, tensor input of decoder.layers.0.mlp.linear_fc2",
         "drop --lean-mlp"),
        ("skipped step", "step 2, rank 0, module embedding.word_embeddings, tensor weight", "drop --reuse-fp32-param"),
        ("resume", "step 3, rank 0, module embedding.word_embeddings, tensor exp_avg of weight",
         "drop --reuse-fp32-param"),
    ], done.stdout  # fmt: skip
    assert report["layouts"][0]["mismatch"]["step"] == 0
    assert all(each["title"] in page and each["title"] in done.stdout for each in report["findings"])


def test_what_we_lack_is_not_checked_and_no_fault(checkout):
    lacking = "    __import__('torch.utils.cpp_extension').utils.cpp_extension.load(name='novel').run()\n"
    plant(checkout, ("    hidden, _ = mlp", f"{lacking}    hidden, _ = mlp"))
    done, report, _ = check(checkout, "--lean-mlp --decoupled-lr 1e-3")
    assert (done.returncode, report["findings"]) == (3, []), done.stdout
    assert [part.split()[0] for part in report["partial"]] == ["--decoupled-lr", "--lean-mlp"]
    assert "novel" in report["partial"][1]


def run_scripted(stops, world_size, most_ranks, crash, seconds=180):
    """TP 2 and PP 2, where --lean-mlp crashes in each layout for which `stops` holds. Also returns the launches."""
    sizes = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    reading = read(f"{JOB} --lean-mlp {sizes}".split(), world_size, most_ranks)
    smalls, launches = reading.small_jobs, []
    stop = Symptom("crash", "it stops", "", crash.error, crash=crash, event=crash.event, step=crash.step)
    report = blank_report(reading.job, reading.flags, Plan(smalls, smalls[0], smalls[0], []), Settings())
    report.against = Judged("MindSpeed", "", "", "")

    def trials_of(small):
        def run(line, launch, replays):
            launches.append((small.world_size, launch.name))
            return Outcome([stop], stop) if stops(small) and "--lean-mlp" in line else Outcome()

        return SimpleNamespace(job=small, run=run, avoiding=lambda *_: "--lean-mlp")

    Runner(reading, report, trials_of, print).run([], seconds)
    assert len(smalls) == 2
    return report, launches


def test_what_we_lack_in_one_of_several_layouts_makes_the_verdict_partial():
    report, _ = run_scripted(lambda small: small.tp > 1, 4, 2, Crash("", our_lack="no stand-in"))
    assert (report.verdict, report.partial) == ("partial", ["--lean-mlp (no stand-in)"])


@pytest.mark.parametrize(
    ("stops", "sizes", "crash", "verdict"),
    [
        (lambda small: small.tp == 1, (8, 8), Crash("Race", event="training", step=1), "conforms"),
        (lambda small: small.tp == 2, (8, 8), Crash("TypeError"), "fails"),
        (lambda small: True, (4, 2), Crash("TypeError", trace="overlap.py post_validate_args"), "partial"),
        (lambda small: True, (4, 2), Crash("TypeError"), "fails"),
    ],
)
def test_a_crash_for_want_of_an_axis_is_no_finding(stops, sizes, crash, verdict):
    report, _ = run_scripted(stops, *sizes, crash)
    assert (report.verdict, len(report.findings)) == (verdict, verdict == "fails")
    assert verdict == "fails" or crash.error in " ".join([*report.notes, *report.partial])


def test_many_ranks_only_train_and_resume_and_are_named_if_time_runs_out():
    report, launches = run_scripted(lambda small: False, 8, 8, Crash(""))
    assert [name for ranks, name in launches if ranks == 8] == ["training", "resume"]
    assert (report.verdict, (2, "skipped step") in launches) == ("conforms", True)
    report, first = run_scripted(lambda small: False, 8, 8, Crash(""), seconds=0)
    assert first == launches[:-2]
    assert (report.verdict, report.partial) == ("partial", ["TP 2, PP 2, DP 2 (not reached within --time-limit 0)"])


def test_shrinking_adds_nothing_that_mindspeed_would_stumble_over():
    def lines(*words):
        reading = read(words, 512, 8)
        return [small_line(reading.job, small, reading.passed) for small in reading.small_jobs]

    script = f"@{SCRIPTS / 'latent_moe_512.sh'}"
    first, last = lines(script)
    assert (first["--pipeline-model-parallel-size"], "--noop-layers" in first) == (["1"], False)
    assert "--noop-layers" in last
    assert "--reset-position-ids" not in first
    assert "--reset-position-ids" in lines(script, "--reset-position-ids")[0]
    (normed,) = lines(*f"{JOB} --use-distributed-optimizer --qk-layernorm --kv-channels 128".split())
    assert normed["--kv-channels"] == ["128"]


def test_mindspeed_gets_the_flags_that_we_lack_and_none_that_names_a_file():
    ours = "--swap-attention --optimization-level 1 --brand-new 3 --moe-zero-memory-num-layers 9 --post-norm"
    files = "--save /ckpt --load /ckpt --data-path /data --profile --profile-save-path /p --enable-hf2mg-convert"
    reading = read(f"{JOB} {ours} {files} --fp8-format e4m3".split(), 64, 8)
    (small,) = reading.small_jobs
    line = small_line(reading.job, small, reading.passed)
    assert line.keys() >= {"--swap-attention", "--optimization-level", "--brand-new", "--reuse-fp32-param"}
    assert (line["--num-layers"], line["--moe-zero-memory-num-layers"]) == (["2"], ["2"])
    assert not line.keys() & {*files.split(), "--post-norm", "--fp8-format"}
    assert (reading.flags.partial, reading.flags.refusals) == (["--post-norm", "--fp8-format"], [])
    assert line.keys() - without(line, storing_state(line, reading.passed)).keys() == {"--reuse-fp32-param"}


def test_the_small_line_describes_the_small_job():
    reading = read([f"@{SCRIPTS / 'latent_moe_512.sh'}"], None, 8)
    for small in reading.small_jobs:
        line = small_line(reading.job, small, reading.passed)
        again = read([word for flag in line for word in (flag, *line[flag])], small.world_size, 8).job
        sizes = "tp pp ep layers hidden heads ffn sequence experts expert_ffn shared_ffn moe_layers latent top_k"
        assert [getattr(again, name) for name in sizes.split()] == [getattr(small, name) for name in sizes.split()]
        assert again.options.noops() == small.options.noops()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--against {root}/nothing", "does not exist"),
        ("--against {root} --megatron {root}", "no {root}/pretrain_gpt.py"),
    ],
)
def test_a_path_that_cannot_serve_is_bad_usage(checkout, capsys, options, message):
    (checkout / "pretrain_gpt.py").unlink()
    assert main(f"{options} -- {JOB}".format(root=checkout).split()) == 2
    assert message.format(root=checkout) in capsys.readouterr().err
