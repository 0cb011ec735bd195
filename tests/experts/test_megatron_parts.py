"""One rank's experts by themselves, in a layout that is only described: their marks, checkpoints and refusals."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig

from mindspeed_npu.megatron.experts import GroupedExperts, SequentialExperts, checks
from mindspeed_npu.megatron.experts.permutation import fuse_permutation
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.fp8 import sequential
from mindspeed_npu.megatron.versions import moe

HIDDEN, FFN = 4, 12
GROUPED = {"moe_grouped_gemm": True}


def group(rank, size):
    return SimpleNamespace(rank=lambda: rank, size=lambda: size)


def groups(ep=(1, 2), tp=(2, 3), dp=(4, 5)):
    return SimpleNamespace(ep=group(*ep), expt_tp=group(*tp), expt_dp=group(*dp))


def config(**fields):
    made = TransformerConfig(num_layers=1, hidden_size=HIDDEN, num_attention_heads=1, add_bias_linear=False)
    usual = {"num_moe_experts": 4, "moe_ffn_hidden_size": FFN, "use_cpu_initialization": True}
    vars(made).update(usual, **fields)
    return made


def experts(layout=None, **fields):
    return GroupedExperts(2, config(**fields), layout or groups(), Options(**GROUPED))


@pytest.mark.parametrize(
    ("ep", "tp", "dense_tp", "is_dense_like"), [(1, 1, 1, True), (1, 3, 3, True), (2, 1, 1, False), (1, 1, 3, False)]
)
def test_the_weights_carry_megatrons_marks(ep, tp, dense_tp, is_dense_like):
    layer = experts(groups((0, ep), (0, tp)), tensor_model_parallel_size=dense_tp, params_dtype=torch.float16)
    marks = {"tensor_model_parallel": True, "partition_stride": 1, "allreduce": is_dense_like}
    marks["reordered_by"] = "moe_grouped_gemm"
    assert [vars(weight) for weight in layer.parameters()] == [
        marks | {"partition_dim": axis, "stacked_shape": shape}
        for axis, shape in ((1, layer.shape1), (0, layer.shape2))
    ]
    assert [(weight.shape, weight.dtype) for weight in layer.parameters()] == [
        (shape, torch.float16) for shape in ((HIDDEN, 2 * FFN // tp), (2 * FFN // tp, HIDDEN))
    ]


def test_weights_are_drawn_in_fp32_and_made_where_the_config_says(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "meta")
    assert experts(use_cpu_initialization=False, perform_initialization=False).weight1.is_meta
    torch.set_default_dtype(torch.float16)
    try:
        layer = experts(init_method=lambda weight: weight.fill_(0.1))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(layer.weight1, torch.full((HIDDEN, 8), 0.1))


@pytest.mark.parametrize(
    ("granularity", "modules", "recomputes"),
    [("selective", ["moe_act"], True), ("selective", ["moe"], False), ("full", ["moe_act"], False)],
)
def test_megatrons_own_flag_recomputes_the_activation(granularity, modules, recomputes):
    assert experts(recompute_granularity=granularity, recompute_modules=modules).recompute_activation == recomputes


def test_the_experts_check_their_arguments_and_need_no_probabilities():
    layer, tokens, counts = experts(moe_apply_probs_on_input=True), torch.ones(3, HIDDEN), torch.tensor([1, 2])
    assert torch.equal(layer(tokens, counts, None)[0], layer(tokens, counts, torch.ones(3))[0])
    with pytest.raises(ValueError, match=r"^probs"):
        layer(tokens, counts, torch.ones(2))


@pytest.mark.parametrize("singleton", [False, True])
def test_each_piece_of_a_checkpoint_names_its_place_and_its_replica(singleton):
    layer = experts(gated_linear_unit=True, activation_func=F.silu)
    state = layer.sharded_state_dict("p.", ((0, 5, 7),), {"singleton_local_shards": singleton})
    pieces = [piece for name in ("weight1", "weight2") for piece in state[f"p.{name}"].build()]
    assert {piece.replica_id for piece in pieces} == {(0, 0, 4)}
    if singleton:
        expected = [(f"{e}.linear_fc1.weight_{half}", (5, 8, 0), (7, FFN, HIDDEN)) for e in (2, 3) for half in "wv"]
        expected += [(f"{e}.linear_fc2.weight", (5, 0, 8), (7, HIDDEN, FFN)) for e in (2, 3)]
    else:
        expected = [("linear_fc1.weight", (5, e, row, 0), (7, 4, 2 * FFN, HIDDEN)) for e in (2, 3) for row in (8, 20)]
        expected += [("linear_fc2.weight", (5, e, 0, 8), (7, 4, HIDDEN, FFN)) for e in (2, 3)]
    assert [
        (piece.key.removeprefix("p.experts."), piece.global_offset, piece.global_shape) for piece in pieces
    ] == expected
    extra = state["p.local_experts.1.linear_fc2._extra_state"]
    place = ("3.", (5,)) if singleton else ("", (5, 3))
    assert (extra.key, extra.global_offset) == (f"p.experts.{place[0]}linear_fc2._extra_state", place[1])
    assert (extra.replica_id, extra.data, len(state)) == ((0, 2, 4), None, 6)
    assert layer.sharded_state_dict()["weight1"].key == "experts.linear_fc1.weight"


@pytest.mark.parametrize(("gated", "suffix"), [(True, ""), (False, "_transposed")])
def test_a_flattened_checkpoint_renames_square_state_unless_it_is_gated_and_joins_its_runs(gated, suffix):
    factory = experts(hidden_size=FFN, gated_linear_unit=gated).sharded_state_dict("p.", ((0, 5, 7),))["p.weight2"]
    values, span = torch.arange(3.0, 60), slice(3, 60)
    with mock.patch.object(ShardedTensor, "from_rank_offsets_flat", mock.call, create=True):
        saved = factory.build_fn("key", values, "replica", span)
    runs = [(args, kwargs) for _, args, kwargs in saved["runs"]]
    assert [(args[0], *args[2:]) for args, _ in runs] == [
        (f"key{suffix}", (1, 4, FFN), (0, 5, 7), (1, expert, 4), (2, 2, 3)) for expert in (2, 3)
    ]
    assert [kwargs for _, kwargs in runs] == [
        {"replica_id": "replica", "prepend_axis_num": 1, "flattened_range": slice(*ends)} for ends in ((3, 48), (0, 12))
    ]
    assert torch.equal(
        factory.merge_fn({"runs": [args[1] for args, _ in runs], "span": saved["span"].unwrap()}), values
    )


@pytest.mark.parametrize("flaw", ["shape", "ours too"])
def test_sequential_weights_that_do_not_fit_are_left_for_torch_to_report(flaw):
    layer, keys = experts(), [f"local_experts.{index}.linear_fc1.weight" for index in range(2)]
    state = dict.fromkeys(keys, torch.ones(4, HIDDEN))
    state |= {keys[1]: torch.ones(5, HIDDEN)} if flaw == "shape" else {"weight1": layer.weight1}
    assert layer.load_state_dict(state, strict=False).unexpected_keys == keys


def test_a_state_dict_keeps_variables_only_on_request():
    layer = experts()
    assert [layer.state_dict(keep_vars=keep)["weight1"].requires_grad for keep in (False, True)] == [False, True]


def squared_relu(x):
    return x


@pytest.mark.parametrize(
    ("function", "names"),
    [(F.gelu, ["gelu", "geglu"]), (F.silu, [None, "swiglu"]), (squared_relu, ["squared_relu", None]), (1, [None] * 2)],
)
def test_each_activation_has_its_name_or_is_refused(function, names):
    for gated, name in enumerate(names):
        given = config(activation_func=function, gated_linear_unit=bool(gated))
        if name:
            assert checks.activation_of(given) == name
        else:
            with pytest.raises(ValueError, match="activation_func="):
                checks.check_model(given, Options(**GROUPED), groups())


ALL_TO_ALL = {"moe_token_dispatcher_type": "alltoall"}


@pytest.mark.parametrize(
    ("flag", "taken", "refused", "cause"),
    [
        (None, {"moe_ffn_hidden_size": 3}, {"moe_ffn_hidden_size": 4}, "moe_ffn_hidden_size"),
        (None, {"num_moe_experts": 2}, {"num_moe_experts": 3}, "expert_model_parallel_size"),
        (None, {"moe_latent_size": None}, {"moe_latent_size": 2}, "moe_latent_size"),
        (None, {"moe_router_topk": 1, "moe_apply_probs_on_input": True}, {"moe_router_topk": 2}, "moe_router_topk"),
        (None, {"moe_permute_fusion": True}, {"add_bias_linear": True}, r"moe_grouped_gemm \(.*bias"),
        ("moe_allgather_overlap_comm", {}, {"moe_permute_fusion": True}, "moe_permute_fusion"),
        ("moe_alltoall_overlap_comm", ALL_TO_ALL, {"moe_token_dispatcher_type": "flex"}, " alltoall, not flex"),
        (
            "moe_bmm_mc2",
            ALL_TO_ALL | {"moe_pad_expert_input_to_capacity": True},
            {"moe_token_dispatcher_type": "allgather"},
            " alltoall, not allgather",
        ),
    ],
)
def test_one_setting_turns_a_model_that_is_taken_into_one_that_is_refused(flag, taken, refused, cause):
    options = Options(**GROUPED, **{flag: True} if flag else {})
    checks.check_model(config(**taken), options, groups())
    with pytest.raises(ValueError, match=cause):
        checks.check_model(config(**taken | refused), options, groups())


@pytest.mark.parametrize(
    ("shape", "counts", "named"),
    [
        ((3, 5), [1, 2], "tokens"),
        ((3, 6, 1), [1, 2], "tokens"),
        *(((3, 2), c, "tokens_per_expert") for c in ([3], [-1, 4], [1, 1])),
    ],
)
def test_sequential_experts_refuse_each_misfit_alone(shape, counts, named):
    layer = SimpleNamespace(_width=6, tp_group=group(0, 3), num_local_experts=2)
    for width in (2, 6):
        SequentialExperts._check(layer, torch.ones(3, width), [0, 3])
    with pytest.raises(ValueError, match=f"^{named} must"):
        SequentialExperts._check(layer, torch.ones(shape), counts)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("change", [{}, {"is_expert": False}, {"skip_bias_add": False}, {"subclass": True}], ids=str)
def test_only_an_experts_stock_linear_gets_other_matmuls(change, fused):
    kind = type("Own", (ColumnParallelLinear,), {}) if "subclass" in change else RowParallelLinear
    linear, matmuls = kind.__new__(kind), mock.Mock(forward=F.linear, wgrad=lambda x, grad: grad.T @ x)
    torch.nn.Module.__init__(linear)
    vars(linear).update({"is_expert": True, "skip_bias_add": True, "gradient_accumulation_fusion": fused} | change)
    linear.weight, linear.bias = torch.nn.Parameter(torch.ones(2, 3)), "bias"
    linear.weight.main_grad = torch.zeros(2, 3)
    sequential.quantize_linears(linear, lambda: lambda: matmuls)
    assert ("forward" in vars(linear)) == (not change)
    if not change:
        output, bias = linear(torch.ones(1, 3))
        output.sum().backward()
        assert (bias, matmuls.accumulate_wgrad.called, linear.weight.grad is None) == ("bias", fused, fused)


def test_no_group_is_a_group_of_one():
    assert [(moe.rank_in(each), moe.size_of(each)) for each in (None, group(2, 3))] == [(0, 1), (2, 3)]


def test_a_dispatcher_that_another_library_has_wrapped_keeps_its_permutation(monkeypatch):
    stock, stage = moe.MoEAlltoAllTokenDispatcher, "token_permutation" if moe.is_0_12() else "dispatch_preprocess"
    assert moe.OwnPermutation.is_possible()
    inner = getattr(stock, stage)
    monkeypatch.setattr(stock, stage, lambda *args: inner(*args))
    layer = SimpleNamespace(token_dispatcher=(dispatcher := stock.__new__(stock)))
    fuse_permutation(layer, config())
    assert layer.token_dispatcher is dispatcher
