"""Megatron's `LayerNormColumnParallelLinear`, built directly."""

import warnings
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st
from megatron.core.tensor_parallel.layers import ColumnParallelLinear

from conformance.bounds import Bounded
from conformance.compare import assert_identical, assert_within
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, Case, with_each_norm
from conformance.contracts.norm_linear.layers import building, fused_layer, layer_for, run_layer
from conformance.contracts.norm_linear.parallel import Sharded, as_a_layer, sharded_cases
from conformance.meters import NewStorages
from conformance.strategies import Fill, fills, float_dtypes, sizes
from conformance.training import Layout, Model
from mindspeed_npu.megatron.layernorm_linear.wgrad_accumulation import wgrad_gemm_accum_fp32

RMS, LAYER = with_each_norm(Case(leading=(4, 2)))


def run_case(subject, case, config=None):
    return run_layer(*layer_for(subject, case, config=config))


@contract(
    FEATURE,
    ranks=(2, 1, 4),
    cases=lambda world: sharded_cases(world, tp=st.none()).map(as_a_layer),
    always=[
        Sharded(replace(share, zero_centered_gamma=True, eps=0.25), split)
        for share, split in ((RMS, True), (LAYER, False))
    ],
    examples=9,
)
def test_the_layer_computes_the_formula(ranks, case):
    case.judge(ranks.run(run_case, case))


@contract(FEATURE, ranks=2)
def test_a_config_may_defer_the_embeddings_weight_gradient(ranks):
    case = Sharded(RMS, True)
    case.judge(ranks.run(run_deferring, case))


def run_deferring(subject, case):
    layer, x, upstream = layer_for(subject, case)
    # Set afterwards, since the config insists on a pipeline for it.
    layer.config.defer_embedding_wgrad_compute = True
    return run_layer(layer, x, upstream)


def check_bias(subject):
    case = Sharded(LAYER, True)
    (adding, x, _), (skipping, _, _) = (layer_for(subject, case, skip_bias_add=skip) for skip in (False, True))
    without, _, _ = layer_for(subject, Sharded(replace(LAYER, absent=("bias",)), True), skip_bias_add=True)
    assert adding(x)[1] is None
    assert without(x)[1] is None
    assert skipping(x)[1] is skipping.bias
    assert_identical("the output under skip_bias_add", skipping(x)[0], without(x)[0])


@contract(FEATURE, ranks=2)
def test_the_bias_is_added_or_returned_and_never_both(ranks):
    ranks.run(check_bias)


def check_fresh_layer(subject, tp, on_host):
    for norm, centered, stride in (("LayerNorm", False, 1), ("RMSNorm", True, 2)):
        model = Model(norm=norm, config={"use_cpu_initialization": on_host, "layernorm_zero_centered_gamma": centered})
        with building(subject, Layout(tp=tp), model) as config:
            stock = ColumnParallelLinear(6, 16, config=config, init_method=config.init_method, stride=stride)
        with building(subject, Layout(tp=tp), model) as config:
            layer = fused_layer(config, 6, 16, stride=stride)

        norm_names = ["layer_norm_weight", "layer_norm_bias"][: 2 if norm == "LayerNorm" else 1]
        assert [name for name, _ in layer.named_parameters()] == [*norm_names, "weight", "bias"]
        for name, expected in stock.named_parameters():
            parameter = getattr(layer, name)
            assert_identical(name, parameter, expected)
            assert (parameter.device, vars(parameter)) == (expected.device, vars(expected))
        for name, value in zip(norm_names, (0 if centered else 1, 0), strict=False):
            parameter = getattr(layer, name)
            assert_identical(name, parameter, torch.full((6,), value, dtype=config.params_dtype))
            assert parameter.device == stock.weight.device
            assert parameter.sequence_parallel == (tp > 1)
            assert not getattr(parameter, "tensor_model_parallel", False)


@contract(FEATURE, ranks=(2, 4))
@pytest.mark.parametrize("on_host", [False, True])
def test_a_fresh_layer_has_stocks_values_and_transformer_engines_names(ranks, on_host):
    for tp in {1, ranks.size}:
        ranks.run(check_fresh_layer, tp, on_host)


def check_refusals(subject):
    with building(subject, Layout(tp=2)) as config:
        for name in ("gather_output", "is_expert", "skip_weight_param_allocation"):
            with pytest.raises(ValueError, match=name):
                fused_layer(config, **{name: True})
        for keywords in ({"out": 7}, {"out": 6, "stride": 2}):
            with pytest.raises(ValueError, match="output_size"):
                fused_layer(config, **keywords)
        with pytest.raises(ValueError, match=r"\bx\b"):
            fused_layer(config)(torch.ones(2, 1, 9, device=subject.device))
        config.normalization = "L2Norm"
        with pytest.raises(ValueError, match="normalization"):
            fused_layer(config)
    for layout in (Layout(), Layout(tp=2, sequence_parallel=False)):
        with (
            building(subject, layout, use_ascend_mc2=True) as config,
            pytest.raises(ValueError, match=r"use-ascend-mc2.*sequence-parallel.*tensor-model-parallel-size"),
        ):
            fused_layer(config)
    with building(subject) as config, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config.sequence_parallel = True
        assert not fused_layer(config).sequence_parallel
    assert any("sequence_parallel" in str(warning.message) for warning in caught)


@contract(FEATURE, ranks=2)
def test_what_the_layer_cannot_do_is_refused_by_name(ranks):
    ranks.run(check_refusals)


def check_recompute_switch(subject):
    layer, x, upstream = layer_for(subject, Sharded(LAYER, True))
    kept, results = [], []
    for switch in (layer.enable_recompute_norm, layer.disable_recompute_norm):
        switch()
        with NewStorages(subject.device) as storages:
            output, _ = layer(x)
        kept.append(storages.live_bytes() - output.untyped_storage().nbytes())
        results.append(torch.autograd.grad(output, [x, *layer.parameters()], upstream))
    selective = {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}
    assert layer_for(subject, Sharded(LAYER, True), config=selective)[0].recompute_norm
    assert kept[0] == 0
    assert kept[1] >= x.nbytes
    for recomputed, plain in zip(*results, strict=True):
        assert_identical("a gradient under recompute", recomputed, plain)


@contract(FEATURE, ranks=2, depth="default")
def test_norm_recompute_is_switched_on_and_off(ranks):
    ranks.run(check_recompute_switch)


def accumulate(subject, case, marks):
    """Two backwards into a main_grad that already holds something."""
    layer, x, upstream = layer_for(subject, case, config={"gradient_accumulation_fusion": True})
    start = Fill().make(layer.weight.shape, torch.float32)
    vars(layer.weight).update(main_grad=subject.place(start), **marks)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        for _ in range(2):
            layer(x)[0].backward(upstream)
    weight = layer.weight
    grad = None if weight.grad is None else weight.grad.cpu()
    return start, weight.main_grad.cpu(), grad, getattr(weight, "grad_added_to_main_grad", None)


@contract(FEATURE, ranks=2)
@pytest.mark.parametrize(
    "marks", [{}, {"grad_added_to_main_grad": False, "zero_out_wgrad": True}], ids=["bare", "under Megatron"]
)
def test_the_weight_gradient_accumulates_into_main_grad(ranks, marks):
    case = Sharded(LAYER, True)
    whole = case.whole(ranks.size)
    starts, totals, grads, flags = zip(*ranks.run(accumulate, case, marks), strict=True)
    start, once = torch.cat(starts), whole.bounds()["weight.grad"]
    exact = start.double() + 2 * whole.oracle()["weight.grad"]
    assert_within("main_grad", torch.cat(totals), exact, Bounded.exact(start) + once + once, torch.float32)
    for grad, flag in zip(grads, flags, strict=True):
        assert (flag and not grad.any()) if marks else grad is None


@contract(
    FEATURE,
    portable=True,
    cases=st.tuples(sizes(70), sizes(20, 1), sizes(20, 1), float_dtypes(), st.booleans(), fills()),
    always=[(rows, 9, 5, torch.bfloat16, True, Fill()) for rows in (0, 33)],
    examples=15,
)
def test_accumulation_rounds_only_to_main_grads_dtype(subject, case):
    rows, width, out, dtype, in_fp32, fill = case
    x, grad = fill.make([rows, width], dtype), fill.make([rows, out], dtype, salt=1)
    start = fill.make([out, width], torch.float32 if in_fp32 else torch.bfloat16, salt=2)
    main_grad = subject.place(start)
    wgrad_gemm_accum_fp32(subject.place(x), subject.place(grad), main_grad)
    # The old value is one more term of the sum.
    left = Bounded.exact(torch.cat([grad.t().double(), torch.eye(out)], 1))
    bound = left @ Bounded.exact(torch.cat([x.double(), start]))
    assert_within("main_grad", main_grad, bound.value, bound.rounded(start.dtype), start.dtype)


@contract(FEATURE, ranks=2)
@pytest.mark.parametrize("frozen", [(), ("weight", "bias", "norm_weight")], ids=["no main_grad", "frozen"])
def test_accumulation_needs_no_main_grad(ranks, frozen):
    case = Sharded(replace(RMS, frozen=frozen), True)
    case.judge(ranks.run(run_case, case, {"gradient_accumulation_fusion": True}))
