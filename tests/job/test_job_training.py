"""Sound jobs conform, and a planted fault fails one at the step, rank, module and tensor where it was planted."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from conformance import tolerances
from conformance.job.plan import blank_report, make_plan, read_job
from conformance.job.runner import Runner
from conformance.job.text import describe_outcome
from conformance.report.page import write_page

pytestmark = [pytest.mark.ranks(2), pytest.mark.depth("default")]

TP, PP, EP = (f"--{axis}-model-parallel-size 2" for axis in ("tensor", "pipeline", "expert"))
BASE = "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 2048 --bf16 --ckpt-format torch"
MOE = "--num-experts 8 --swiglu --disable-bias-linear --moe-token-dispatcher-type alltoall --moe-grouped-gemm"


def check(ranks, text, world_size=2, measure=False):
    job, flags = read_job(f"{BASE} {text}".split(), world_size, {})
    plan = make_plan(job, ranks.size)
    report = blank_report(job, flags, plan, ranks.subject.settings)
    runner = Runner(ranks.pool, ranks.subject)
    runner.train(plan, report)
    if measure:
        runner.measure(job, plan, report)
    return report


def test_a_job_with_every_feature_conforms_and_saves(ranks, tmp_path):
    features = "--compress-activation 1-3,5 --compress-optimizer --reuse-fp32-param --fused-norm-linear"
    # Megatron's own fused SwiGLU keeps as little as our experts do.
    features += " --normalization RMSNorm --no-bias-swiglu-fusion"
    report = check(ranks, f"{EP} {MOE} {features} --use-distributed-optimizer --ckpt-format torch_dist", measure=True)
    document = json.loads(json.dumps(report.as_document(), allow_nan=False))
    (layout,) = document["layouts"]
    assert (document["format_version"], document["verdict"]) == (1, "conforms"), describe_outcome(report)
    assert 0 < layout["worst_share_of_bound"] <= 1
    assert 0 < layout["resumed_after_step"] < len(layout["losses"]["job"]) == len(layout["losses"]["stock"])
    assert layout["losses"]["job"][-1] < layout["losses"]["job"][0]
    assert {saving["feature"] for saving in document["savings"]} == set(document["features"])
    assert len(document["features"]) == 5
    for saving in document["savings"]:
        assert 0 < saving["baseline"] - saving["measured"] < saving["estimated_saving_at_full_size"], saving
    # A bf16 weight and its master take 6 bytes apart and 4.125 as one, beside 12 of moments and gradient.
    (masters,) = (saving for saving in document["savings"] if saving["feature"] == "master-weights")
    assert masters["measured"] / masters["baseline"] >= (4.125 + 12) / (6 + 12) - tolerances.ALLOCATOR_SLACK
    write_page(document, tmp_path / "job.html")
    assert document["headline"] in (tmp_path / "job.html").read_text()


LATENT = f"@{Path(__file__).parent / 'scripts' / 'latent_moe_512.sh'}"
NO_AXES = "--tensor-model-parallel-size 1 --expert-model-parallel-size 1 --pipeline-model-parallel-size 1"
SPLIT = "--context-parallel-size 2 --attention-dropout 0 --position-embedding-type rope --reset-attention-mask"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


@pytest.mark.parametrize(
    "text",
    [
        f"{LATENT} {NO_AXES} {PP}",
        f"{SPLIT} --stage sft --is-instruction-dataset --no-pad-to-seq-lengths --finetune --ckpt-format torch_dist",
        f"{EP} {MOE} {FULL} --fp8-format hybrid --fp8-amax-history-len 4 --no-fp8-wgrad",
        f"{TP} {MOE} --sequence-parallel --moe-tp-extend-ep --finetune",
    ],
    ids=["latent", "context-parallel", "fp8", "weights-of-spread-experts"],
)
def test_the_fields_models_conform(ranks, text):
    report = check(ranks, text)
    assert report.verdict == "conforms", describe_outcome(report)


def plant(subject, fault):
    """On rank 1 alone."""
    from megatron.core.optimizer.optimizer import MixedPrecisionOptimizer

    from mindspeed_npu.fp8.delayed import AmaxHistory
    from mindspeed_npu.megatron.experts.grouped import GroupedExperts
    from mindspeed_npu.megatron.layernorm_linear.column import LayerNormColumnParallelLinear
    from mindspeed_npu.megatron.optimizer.adapted import AdaptedChain

    def wrap(owner, name, change):
        sound = getattr(owner, name)
        mock.patch.object(owner, name, lambda *args, **kwargs: change(sound, *args, **kwargs)).start()

    def unweighted(forward, experts, tokens, counts, probs):
        return forward(experts, tokens, counts, probs * 0 + 1)

    def late_nan(forward, linear, *args, **kwargs):
        linear.calls = getattr(linear, "calls", 0) + 1
        output, bias = forward(linear, *args, **kwargs)
        return output * torch.nan if linear.calls > 2 else output, bias

    def scaled_input_gradient(forward, experts, tokens, *args):
        copy = tokens.clone()
        copy.register_hook(lambda gradient: gradient * 1.5)
        return forward(experts, copy, *args)

    def scaled_norm_gradient(init, linear, *args, **kwargs):
        init(linear, *args, **kwargs)
        linear.layer_norm_weight.register_hook(lambda gradient: gradient * 1.5)

    def forgetful(load, chain, *args, **kwargs):
        load(chain, *args, **kwargs)
        for state in chain.optimizer.state.values():
            state["exp_avg_sq"].zero_()

    def stale(reload, *args, **kwargs):
        pass

    def other_scale(scale_for, *args):
        return scale_for(*args) * 1.01

    def crash(forward, *args):
        raise RuntimeError("planted crash")

    if dist.get_rank() == 1:
        wrap(
            *{
                "unweighted": (GroupedExperts, "forward", unweighted),
                "late NaN": (LayerNormColumnParallelLinear, "forward", late_nan),
                "input gradient": (GroupedExperts, "forward", scaled_input_gradient),
                "norm gradient": (LayerNormColumnParallelLinear, "__init__", scaled_norm_gradient),
                "forgetful": (AdaptedChain, "load_parameter_state", forgetful),
                "stale masters": (MixedPrecisionOptimizer, "reload_model_params", stale),
                "other scale": (AmaxHistory, "scale_for", other_scale),
                "crash": (GroupedExperts, "forward", crash),
            }[fault]
        )


def uproot(subject):
    mock.patch.stopall()


@pytest.mark.parametrize(
    ("fault", "text", "place"),
    [
        ("unweighted", f"{EP} {MOE}", (1, 1, "decoder.layers.0.mlp.experts", "output")),
        ("late NaN", f"{PP} --fused-norm-linear", (2, 1, "decoder.layers.1.self_attention.linear_qkv", "output")),
        ("input gradient", f"{EP} {MOE}", (1, 1, "decoder.layers.1.mlp.experts", "gradient of the input")),
        ("norm gradient", f"{PP} --fused-norm-linear", (1, 1, "decoder.layers.1.", "gradient of layer_norm_weight")),
        ("forgetful", "--use-distributed-optimizer --reuse-fp32-param", (2, 1, "decoder.", "exp_avg_sq of ")),
        ("crash", f"{EP} {MOE}", (1, 1, "", "")),
    ],
)
def test_a_planted_fault_is_located(ranks, fault, text, place):
    ranks.run(plant, fault)
    try:
        report = check(ranks, text)
    finally:
        ranks.run(uproot)
    found = report.layouts[0].mismatch
    assert report.verdict == "fails"
    assert (found.step, found.rank) == place[:2], found
    assert (found.module or "").startswith(place[2]), found
    assert (found.tensor or "").startswith(place[3]), found
    assert found.place in report.headline
    assert report.replay in describe_outcome(report)
    json.dumps(report.as_document(), allow_nan=False)


@pytest.mark.parametrize(
    ("fault", "text", "message"),
    [
        ("stale masters", "--use-distributed-optimizer --recompute-norm --no-load-optim", "first masters"),
        ("other scale", "--fp8-format hybrid", "linear_qkv.start_matmuls, call 1: forward"),
    ],
)
def test_a_start_from_weights_and_each_8_bit_matmul_are_judged(ranks, fault, text, message):
    ranks.run(plant, fault)
    try:
        report = check(ranks, text)
    finally:
        ranks.run(uproot)
    assert report.verdict == "fails"
    assert message in report.layouts[0].mismatch.message


def test_a_job_that_stock_cannot_train_gets_no_verdict(ranks):
    shared = "--moe-shared-expert-intermediate-size 64 --moe-shared-expert-overlap"
    report = check(ranks, f"{MOE} {shared} --recompute-activations --recompute-modules shared_experts")
    assert report.verdict == "not run"
    assert "shared_experts" in report.layouts[0].message


def pretend(subject, name):
    """That this release of Megatron lacks something."""
    from conformance.training import versions

    setattr(versions, name, False)


def test_what_the_installed_megatron_lacks_is_worked_around_or_named(ranks):
    try:
        ranks.run(pretend, "SAVES_SHARDED")
        report = check(ranks, "--use-distributed-optimizer --reuse-fp32-param --ckpt-format torch_dist")
        assert (report.verdict, report.layouts[0].checkpoint_format) == ("conforms", "torch")
        assert "cannot save --ckpt-format torch_dist" in report.notes[-1]
        ranks.run(pretend, "HAS_MOE_BIASES")
        report = check(ranks, "--num-experts 4")
        assert report.verdict == "not run"
        assert "has no MoE models with biases" in report.layouts[0].message
    finally:
        ranks.pool.close()
