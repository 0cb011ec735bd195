"""`job --plan`, and what keeps a job from `conforms`."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.job.command import main
from conformance.job.plan import make_plan, read_job
from mindspeed_npu.megatron.command_line import flags_in, options_on_command_line
from mindspeed_npu.megatron.flags.refused import unsupported

ROOT = Path(__file__).parents[2]
LATENT = f"@{Path(__file__).parent / 'scripts' / 'latent_moe_512.sh'}"
STOCK = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --bf16"
JOB = f"{STOCK} --fused-norm-linear"


@pytest.fixture
def plan(tmp_path):
    def run(text, script=None):
        if script:
            (tmp_path / "launch.sh").write_text(script)
        words = [*([f"@{tmp_path}/launch.sh"] if script else []), *shlex.split(text)]
        status = main(["--plan", "--json", str(tmp_path / "plan.json"), "--", *words])
        return status, json.loads((tmp_path / "plan.json").read_text())

    return run


def test_a_published_script_is_whole_and_its_placeholders_get_notes(plan):
    status, found = plan(shlex.quote(LATENT))
    assert (status, found["verdict"], found["starts"], found["partial"]) == (0, "whole", True, [])
    assert " ".join(found["words"]).count("--load your weights --enable-hf2mg-convert") == 1
    for named in ("--load is 'your weights'", "--tokenizer-name-or-path is", "--data-path is ''", "--use-ascend-coc"):
        assert any(named in note for note in found["notes"]), named
    assert not unsupported(flags_in(found["words"]))
    assert options_on_command_line(found["words"])["swap_optimizer"]


def test_its_small_jobs_keep_the_model():
    job, _ = read_job([LATENT], None, {})
    assert (job.expert_ffn, job.shared_ffn, job.moe_layers[:3]) == (1024, 2048, (False, False, True))
    for small in make_plan(job, 8).small_jobs:
        real = [has for layer, has in enumerate(small.moe_layers) if layer not in small.options.noops()]
        assert (small.options.noops(), real[0], real[-1]) == ({small.layers - 1}, False, True)
        assert small.is_latent and small.packed and small.starts_from_weights  # noqa: PT018
        assert small.latent["v_head_dim"] < small.latent["qk_head_dim"] + small.latent["qk_pos_emb_head_dim"] < 64
        assert 0 < small.config["moe_router_group_topk"] < small.config["moe_router_num_groups"] < small.experts
        assert (small.config["mtp_num_layers"], small.options.rope_scaling_type) == (1, "yarn")


def test_a_plan_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "conformance", "job", "--plan", "--", LATENT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT)
    assert (done.returncode, "judge it whole" in done.stdout) == (0, True)
    assert {"torch", "numpy", "megatron"}.isdisjoint(
        line.rpartition("|")[2].strip() for line in done.stderr.splitlines()
    )


@pytest.mark.parametrize(
    ("more", "status", "named"),
    [
        (
            "--moe-fb-overlap --use-ascend-coc --schedules-method dualpipev --context-parallel-algo ulysses_cp_algo",
            0,
            "",
        ),
        ("--fp8-format hybrid --context-parallel-size 2 --attention-dropout 0", 0, ""),
        ("--num-experts 8 --moe-router-enable-expert-bias", 0, ""),
        ("--stage sft --is-instruction-dataset --finetune", 0, ""),
        ("--stage dpo", 2, "--stage dpo"),
        ("--lora-r 8 --lora-target-modules linear_qkv linear_proj", 2, "--lora-target-modules"),
        ("--spec mindspeed_llm.tasks.models.spec.gemma2_spec layer_spec", 2, "gemma2_spec"),
        ("--rope-scaling-type longrope", 2, "longrope"),
        ("--spec my_models.specs layer", 3, "--spec"),
        ("--decoupled-lr 1e-3", 3, "--decoupled-lr"),
        ("--brand-new 1 2", 3, "--brand-new"),
    ],
)
def test_the_exit_status_says_whole_partial_or_would_not_start(plan, more, status, named):
    actual, found = plan(f"{JOB} {more}")
    assert (actual, found["starts"], found["verdict"]) == (status, status != 2, "partial" if status else "whole")
    assert named in " ".join(found["partial"])
    assert bool(unsupported(flags_in(found["words"]))) == (status == 2), "the adaptor would say otherwise"


@pytest.mark.parametrize(
    "more", ["--expert-model-parallel-size 4", "--lr", "--lr 1 2", "--mock-data '#'", "--save a ' '"]
)
def test_a_job_that_megatron_would_refuse_does_not_start(plan, more):
    status, found = plan(f"{JOB} {more}")
    assert (status, found["starts"], found["verdict"]) == (2, False, "partial")
    assert more.split()[0] in " ".join(found["refusals"])


@pytest.mark.parametrize(
    "inert",
    [
        "",
        "--use-ascend-coc",
        "--moe-grouped-gemm",
        "--use-fused-swiglu",
        "--add-dense-bias",
        "--split-param-sync",
        "--recompute-norm --recompute-norm-num-layers 0",
    ],
)
def test_stock_beside_stock_is_partial_and_says_how_to_pass_options(plan, inert):
    status, found = plan(f"{STOCK} {inert}")
    assert (status, "enable(" in found["partial"][0]) == (3, True)


def test_options_that_only_the_program_gives_are_named_until_they_are_passed(plan, tmp_path):
    (tmp_path / "train.py").write_text(
        "import mindspeed_npu\nmindspeed_npu.enable(compress_activation='1-2, 4', recompute_norm=False, "
        "fused_norm_linear=True, compress_optimizer=big)\nraise SystemExit('this must not run')"
    )
    status, found = plan("", f"python train.py {JOB}")
    (reason,) = found["partial"]
    assert (status, "train.py, line 2" in reason) == (3, True)
    assert plan(reason.partition("add them: ")[2], f"python train.py {JOB}")[0] == 0


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (f"D=$(pwd)\npython a.py {JOB} --save $D/x --load $D --data-path $D/corpus", 0),
        (f"\npython a.py {JOB} $UNSET", 0),
        (f"\npython a.py {JOB} $(cat more)", 3),
        (f"\npython a.py {JOB} --save x $(cat more)", 3),
        (f"\npython a.py {JOB} --train-iters $(cat steps)", 3),
        (f"\nsource absent.sh; python a.py {JOB} $MORE", 3),
        (f"TP=2\nsource absent.sh; python a.py {JOB} --tensor-model-parallel-size $TP", 3),
        (f"\npython a.py {JOB} --tensor-model-parallel-size $(cat tp)", 2),
    ],
)
def test_whatever_is_unresolved_and_could_reach_the_flags_is_named_by_its_line(plan, script, status):
    actual, found = plan("", script)
    assert actual == status
    assert ("line 2" in " ".join(found["partial"] + found["refusals"])) == bool(status)
