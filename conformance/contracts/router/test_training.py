"""Small GPTs with MindSpeed-LLM's routers, shared experts and dense first layers."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_block import TransformerBlock

from conformance.contract import contract
from conformance.contracts.router.recipes import FIXED, QWEN3, QWEN3_NEXT, V2, V3
from conformance.training import Job, Layout, compare_with_stock, enable, transformer_config, use_layout, versions
from conformance.training.formulas.router import Formula, assert_close, check
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.router import logs

FEATURES = {
    "moe_grouped_gemm": True,
    "moe_alltoall_overlap_comm": True,
    "use_fused_rmsnorm": True,
    "recompute_activation_function": True,
    "recompute_norm": True,
    "compress_activation": "0",
    "reuse_fp32_param": True,
}
AROUND = {"first_k_dense_replace": 1, "n_shared_experts": 2, "shared_expert_gate": True}


@contract("models", ranks=2, depth="default")
@pytest.mark.parametrize("recipe", [V3, V2, FIXED], ids=["DeepSeek-V3", "DeepSeek-V2", "fixed"])
def test_the_features_train_such_a_model_as_stock(ranks, recipe):
    run = recipe.run(Layout(ep=2), layers=2)
    ranks.run(compare_with_stock, replace(run, options=run.options | AROUND | FEATURES), 1)


def router_gradient(subject, run):
    """With a loss of 0, it is that of the auxiliary losses alone."""
    job = Job(subject, run)
    forward = job.forward
    with mock.patch.object(job, "forward", lambda *args: 0 * forward(*args)):
        job.forward_backward(0)
    (gradient,) = (
        values for key, values in job.parameter_map.by_key(job.gradients()).items() if key.endswith("router.weight")
    )
    return gradient


def compare_with_whole_sequences(subject, recipe, layout, config):
    run = recipe.run(layout, config, dtype=torch.float32)
    expected = router_gradient(subject, replace(run, layout=Layout(replicas=layout.tp * layout.cp)))
    assert expected.any()
    assert_close("gradient of the router", router_gradient(subject, run), expected.double())


@contract("models", ranks=2, depth="default")
@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(cp=2)], ids=["tp", "cp"])
@pytest.mark.parametrize("per_token", [False, True], ids=["mean", "per token"])
def test_a_split_sequence_has_the_losses_of_a_whole_one(ranks, layout, per_token):
    for recipe in (QWEN3, V3):
        config = {"calculate_per_token_loss": per_token, "moe_z_loss_coeff": 0.001}
        ranks.run(compare_with_whole_sequences, recipe, layout, config)


def report_losses(subject, run):
    job, seen = Job(subject, run), []
    for module in job.models[0].modules():
        if isinstance(module, MoELayer):
            module.router.register_forward_pre_hook(lambda router, args: seen.append(router.gating(args[0]).detach()))
    job.forward_backward(0)
    options, totals = Options(**run.options), {}
    loop = {"track_names": [], "num_layers": job.config.num_layers, "moe_layer_freq": job.config.moe_layer_freq}
    keywords = logs.prepare({**loop, "force_initialize": True, "writer": None}, options, job.config)
    versions.report_auxiliary_losses(loss_scale=1 / run.microbatches, iteration=1, total_loss_dict=totals, **keywords)
    return {name: total.cpu() for name, total in totals.items()}, [logits.cpu() for logits in seen]


@contract("models", ranks=4, depth="default")
def test_the_logs_have_each_loss_also_on_a_stage_without_experts(ranks):
    run = V2.run(Layout(tp=2, pp=2), layers=4, dtype=torch.float32, tied_embeddings=False)
    run = replace(run, options=run.options | {"first_k_dense_replace": 1, "noop_layers": "2,3"})
    results = ranks.run(report_losses, run)
    formula = Formula(transformer_config(replace(run, layout=Layout())), Options(**run.options), torch.zeros(16))
    losses = [formula.losses(torch.cat(halves).double()) for halves in zip(results[0][1], results[1][1], strict=True)]
    for totals, _ in results:
        assert len(totals) == 3
        for name, total in totals.items():
            assert_close(name, total, torch.stack([each[name][1] for each in losses]).mean())


def run_shared_experts(subject, run, rows):
    job = Job(subject, run)
    shared = job.models[0].decoder.layers[0].mlp.shared_experts
    x = torch.randn(4, 2, run.model.hidden, generator=torch.Generator().manual_seed(0))
    up, down, gate = (
        weight.detach().cpu().double()
        for weight in (shared.linear_fc1.weight, shared.linear_fc2.weight, shared.gate_weight)
    )
    assert (len(down.T), len(gate)) == (3 * 6, rows)
    first, second = (x.double() @ up.T).chunk(2, -1)
    assert_close(
        "output", shared(subject.place(x)), (F.silu(first) * second) @ down.T * (x.double() @ gate.T).sigmoid()
    )


@contract("models", ranks=1)
@pytest.mark.parametrize("rows", [1, 32])
def test_shared_experts_are_as_wide_as_that_many_experts_and_gated(ranks, rows):
    shared = {"n_shared_experts": 3, "shared_expert_gate": True, "shared_expert_gate_output_dimension": rows}
    run = replace(QWEN3_NEXT, options={"moe_intermediate_size": 6, **shared}).run(dtype=torch.float32)
    ranks.run(run_shared_experts, run, rows)


def kinds_of_layers(subject, first_k, frequency, layout):
    """From one spec for every layer, as MindSpeed-LLM's scripts pass it."""
    enable(subject, first_k_dense_replace=first_k)
    try:
        use_layout(layout)
        config = transformer_config(QWEN3.run(layout, {"moe_layer_freq": frequency}, layers=6))
        spec = get_gpt_layer_local_spec(num_experts=16, normalization="RMSNorm")
        model_parallel_cuda_manual_seed(0)
        layers = TransformerBlock(config, spec, post_layer_norm=False).layers
        return "".join("E" if isinstance(layer.mlp, MoELayer) else "d" for layer in layers)
    finally:
        enable(subject)


@contract("models", ranks=2)
def test_dense_layers_come_first_and_between(ranks):
    for first_k, frequency, kinds in ((1, 2, "ddEdEd"), (4, -1, "ddddEE"), (-1, 3, "EddEdd"), (0, 2, "EEEEEE")):
        assert "".join(ranks.run(kinds_of_layers, first_k, frequency, Layout(pp=2))) == kinds


def train_around_a_check(subject, run):
    checked, plain = Job(subject, run), Job(subject, run)
    for batch in range(2):
        check(checked)
        assert torch.equal(checked.train(batch), plain.train(batch))
    assert torch.equal(checked.weights(), plain.weights())
    assert all(map(torch.equal, checked.buffers().values(), plain.buffers().values()))


@contract("models", ranks=1, depth="default")
def test_the_check_of_a_job_leaves_it_as_it_was(ranks):
    ranks.run(train_around_a_check, V3.run())
