"""What the fused layer, the recompute flags and the deferred gradients take from Megatron's settings."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel.layers import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP

from conformance.contracts.norm_linear.layers import building, fused_layer
from conformance.training import Layout, Model
from mindspeed_npu.megatron import recompute, versions
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.layernorm_linear import adapt_layer, deferred_wgrad
from mindspeed_npu.megatron.layernorm_linear.row import OverlappedRowParallelLinear


def describe_layers(subject):
    with building(subject, Layout(tp=2), Model(norm="LayerNorm", bias=True)) as config:
        layer = fused_layer(config, 4, 8, stride=2)
        with pytest.raises(ValueError, match="output_size is 6"):
            fused_layer(config, 4, 6, stride=2)
        assert fused_layer(config, 4, 6).weight.partition_stride == 1
        for granularity, modules in (("selective", ["layernorm"]), ("selective", ["mlp"]), ("full", ["layernorm"])):
            config.recompute_granularity, config.recompute_modules = granularity, modules
            assert fused_layer(config).recompute_norm == ((granularity, modules) == ("selective", ["layernorm"]))
    marks = {"sequence_parallel": True, "allreduce": True, "reordered_by": "fused_norm_linear"}
    assert vars(layer.layer_norm_weight) == vars(layer.layer_norm_bias) == marks
    assert (layer.weight.partition_stride, layer.input_size, layer.output_size, layer.config) == (2, 4, 8, config)
    assert layer(subject.place(torch.ones(1, 4)))[1] is None
    with pytest.raises(ValueError, match=r"^x must"):
        layer(subject.place(torch.ones(1, 4, dtype=torch.int32)))
    with pytest.raises(ValueError, match=r"^x needs a sequence axis"):
        layer(subject.place(torch.ones(4)))

    own = {"dp_cp_group": "given", "other": 1}
    with mock.patch.object(ColumnParallelLinear, "sharded_state_dict", lambda *given: given):
        assert layer.sharded_state_dict("p.", (1,), own) == (layer, "p.", (1,), own)
        with mock.patch.object(parallel_state, "get_data_parallel_group", dict):
            assert layer.sharded_state_dict() == (layer, "", (), {"dp_cp_group": {"with_context_parallel": True}})


@pytest.mark.ranks(2)
def test_the_fused_layers_marks_defaults_and_checks(ranks):
    ranks.run(describe_layers)


@pytest.mark.parametrize(
    ("skips", "bias", "expected"), [(True, 2, (1, 2)), (False, 2, (3, None)), (False, None, (1, None))]
)
def test_the_row_layers_bias_is_added_or_returned(skips, bias, expected):
    layer = SimpleNamespace(weight="weight", bias=bias, skip_bias_add=skips, gradient_accumulation_fusion="fused")
    with (
        mock.patch("mindspeed_npu.megatron.layernorm_linear.row.row_linear", return_value=1) as linear,
        mock.patch.object(versions, "tp_group_of", lambda given: given is layer),
    ):
        assert OverlappedRowParallelLinear.forward(layer, "x") == expected
    linear.assert_called_once_with("x", "weight", True, "fused")


@pytest.mark.parametrize(("flag", "warnings"), [("fused_norm_linear", 1), ("use_fused_rmsnorm", 0)])
def test_a_layer_with_nothing_to_fuse_is_named(caplog, flag, warnings):
    blocks = {name: type(f"Own{name}{flag}", (), {})() for name in ("self_attention", "mlp")}
    layer = torch.nn.Module()
    vars(layer).update(blocks)
    adapt_layer(layer, Options(**{flag: True}))
    names = ("--fused-norm-linear", *(type(block).__name__ for block in blocks.values()))
    assert [all(name in message for name in names) for message in caplog.messages] == [True] * warnings


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("is_fsdp", [False, True])
def test_deferred_gradients_are_added_in_order_and_leave_nothing_waiting(monkeypatch, sequence_parallel, is_fsdp):
    monkeypatch.setattr(deferred_wgrad, "gather_from_sequence_parallel_region", lambda x, group: x * group)
    total, config = torch.ones(1, 1), SimpleNamespace(sequence_parallel=sequence_parallel)
    weight = SimpleNamespace(
        **{"__fsdp_param__": True, "get_main_grad": lambda: total} if is_fsdp else {"main_grad": total}
    )
    inputs, grads = ([torch.full((1, 1, 1), value) for value in values] for values in ((2.0, 3.0, 9.0), (5.0, 7.0)))
    deferred_wgrad.drain(config, inputs, grads, weight, 10)
    assert (total.item(), inputs, grads) == (1 + 31 * (10 if sequence_parallel else 1), [], [])
    deferred_wgrad.drain(config, inputs, grads, SimpleNamespace(__fsdp_param__=True))


@pytest.mark.parametrize("own", [None, []])
def test_a_linear_without_a_buffer_for_deferred_inputs_keeps_none(own):
    linear = SimpleNamespace(
        config=SimpleNamespace(defer_embedding_wgrad_compute=True), embedding_activation_buffer=own
    )
    deferred_wgrad.building_column(lambda linear: None)(linear)
    linear.embedding_activation_buffer.append(1)
    assert list(linear.embedding_activation_buffer) == ([] if own is None else [1])


def recomputing_layers(options, fully_recomputed):
    """Of a pipeline rank with layers 3 and 4 in its first chunk, and 7 to 9 in its second."""
    for number in (3, 4, 7, 8, 9):
        mlp, config = torch.nn.Module(), SimpleNamespace(recompute_num_layers=fully_recomputed)
        mlp.recompute_activation = False
        with mock.patch.object(versions, "layers_before_chunks", lambda layer: layer and [2, 6]):
            recompute.adapt_layer(SimpleNamespace(layer_number=number, config=config, mlp=mlp), options)
        yield from [number] * mlp.recompute_activation


@pytest.mark.parametrize(
    ("per_rank", "count", "fully_recomputed", "expected"),
    [
        (False, None, None, [3, 4, 7, 8, 9]),
        (False, 0, None, []),
        (False, 1, 1, [4, 8]),
        (True, 3, None, [3, 4, 7]),
        (True, 2, 1, [4, 7]),
        (True, None, 3, [8, 9]),
    ],
)
def test_layers_are_counted_after_the_fully_recomputed_by_chunk_or_by_rank(per_rank, count, fully_recomputed, expected):
    options = Options(
        recompute_activation_function=True,
        recompute_activation_function_num_layers=count,
        enable_recompute_layers_per_pp_rank=per_rank,
    )
    assert list(recomputing_layers(options, fully_recomputed)) == expected


@pytest.mark.parametrize("taken", [None, "input_layernorm", "pre_mlp_layernorm"])
def test_a_norm_that_megatron_recomputes_itself_is_left_to_it(taken):
    layer = torch.nn.Module()
    layer.input_layernorm, layer.pre_mlp_layernorm = torch.nn.LayerNorm(2), torch.nn.LayerNorm(2)
    layer.self_attention, layer.mlp = IdentityOp(), IdentityOp()
    setattr(layer, f"recompute_{taken}", True)
    recompute._recompute_norms(layer)
    ours = {name for name, module in layer.named_children() if "forward" in vars(module)}
    assert ours == {"input_layernorm", "pre_mlp_layernorm"} - {taken}
    assert layer.mlp((1, None)) == (1, None)  # its hook may fire with no norm before it


def test_a_recomputing_mlp_keeps_its_name_and_a_subclasss_forward():
    own = type("Own", (MLP,), {"forward": lambda self: "own"})
    ours = recompute._recomputing(own)
    assert (ours.__name__, ours.forward(None), recompute._recomputing(ours)) == ("Own", "own", ours)
