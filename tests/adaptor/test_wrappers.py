"""A wrapper hands on every argument and the result. Releases and scripts differ in what they pass, and how."""

import inspect
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mindspeed_npu.megatron import active, compression, experts, layernorm_linear, param_sync
from mindspeed_npu.megatron.attention import fusions
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.layernorm_linear import deferred_wgrad
from mindspeed_npu.megatron.optimizer import failed_reads, guards
from mindspeed_npu.megatron.optimizer import table as optimizers
from mindspeed_npu.megatron.patches import device, observed, repairs
from mindspeed_npu.megatron.patches import releases as by_release
from mindspeed_npu.megatron.script import loop

X = torch.ones(2)
CONFIG = SimpleNamespace(
    num_layers=1,
    fp8=None,
    normalization="RMSNorm",
    moe_token_dispatcher_type="allgather",
    expert_tensor_parallel_size=1,
    tensor_model_parallel_size=1,
    defer_embedding_wgrad_compute=False,
    sequence_parallel=False,
    layernorm_zero_centered_gamma=False,
    persist_layer_norm=False,
    memory_efficient_layer_norm=False,
)
# Any of Megatron's objects, with nothing in it for a feature to act on.
PLAIN = SimpleNamespace(
    config=CONFIG,
    layers=[],
    buffers=[],
    expert_parallel_buffers=[],
    chained_optimizers=[],
    is_stub_optimizer=True,
    is_expert=False,
    experts=None,
)
OPTIMIZER = SimpleNamespace(is_stub_optimizer=False, buffers=[], get_parameters=list)
RETURNING = [
    (compression.compressing_checkpoints, [PLAIN], None),
    (lambda forward: compression._LayerCompressor(SimpleNamespace(forward=forward)), [X], None),
    (partial(device.naming_type, device="cpu"), [X], None),
    (device.gathering_unevenly, [X, "group", None], None),
    (device.gathering_unevenly, [X, SimpleNamespace(size=lambda: 1), [2]], None),
    (partial(device.choosing_backend, device="cpu", position=0), [], None),
    (failed_reads.restoring_weights, [PLAIN, {"key": None}], None),
    (fusions.fusing_swiglu, [PLAIN], None),
    (fusions.marking_rotary, [PLAIN], None),
    (fusions.keeping_mark, [PLAIN, print], None),
    (fusions.fusing_rotary, [X, "angles", CONFIG], None),
    (observed._announcing_step, [PLAIN], None),
    (observed._announcing_replicas, [PLAIN], None),
    (guards.saving, [OPTIMIZER], {"a": 1}),
    (guards.saving_gathered, [OPTIMIZER], {"a": 1}),
    (guards.sharding, [PLAIN], {"optimizer": None}),
    (repairs.building_norm, [type, CONFIG], torch.nn.Identity()),
    (repairs.sharding_unpadded, [PLAIN], None),
    (repairs.returning_own_output, [PLAIN], (X, "bias")),
    (layernorm_linear.building_norm, [type, CONFIG], None),
    (by_release._without_gloo, [], None),
    (loop.seeding_apart, [], None),
]
BUILDING = [
    (deferred_wgrad.building_column, [PLAIN]),
    (param_sync.with_selector, [PLAIN]),
    (repairs.indexing_shards, [PLAIN]),
    (repairs.marking_experts, [PLAIN]),
    (experts.building_moe_layer, [PLAIN, CONFIG, PLAIN]),
    (optimizers.building_optimizer, [PLAIN]),
    (param_sync.chaining, [PLAIN]),
    (optimizers.building_groups, []),
]


@pytest.fixture(autouse=True)
def no_options(monkeypatch):
    monkeypatch.setattr(active, "_options", Options())


def named(value):
    return getattr(getattr(value, "func", value), "__name__", "")


@pytest.mark.parametrize(("wrapper", "leading", "result"), RETURNING, ids=named)
def test_further_arguments_and_the_result_pass_through(wrapper, leading, result):
    original = mock.Mock(return_value=result or mock.sentinel.result)
    assert wrapper(original)(*leading, "next", keyword="last") == original.return_value
    original.assert_called_once_with(*leading, "next", keyword="last")


@pytest.mark.parametrize(("wrapper", "leading"), BUILDING, ids=named)
def test_further_arguments_reach_the_constructor(wrapper, leading):
    original = mock.Mock()
    wrapper(original)(*leading, "next", keyword="last")
    original.assert_called_once_with(*leading, "next", keyword="last")


def test_a_compressed_layer_and_its_block_pass_arguments_on_in_every_mode():
    original = mock.Mock()
    layer = SimpleNamespace(activation_compressor=compression._LayerCompressor(SimpleNamespace(forward=original)))
    block = SimpleNamespace(layers=[layer])

    def call_both(*_):
        with torch.set_grad_enabled(bool(_) or torch.is_grad_enabled()):
            assert layer.activation_compressor(X, "next", keyword="last") is original.return_value
            assert compression.compressing_checkpoints(original)(block, "next", keyword="last") is original.return_value

    call_both()
    torch.no_grad()(call_both)()
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(call_both)
    leaf.backward()
    assert original.call_args_list == 3 * [mock.call(first, "next", keyword="last") for first in (X, block)]


def test_the_linears_backward_gets_the_parameter_itself_and_any_other_weight_as_it_was_saved():
    for weight in (torch.nn.Parameter(X), X):
        ctx = SimpleNamespace(saved_tensors=("x", "unpacked"), use_bias=True)
        assert compression.remembering_weight(lambda *given: given)(ctx, "x", weight, 1) == (ctx, "x", weight, 1)
        seen, grad = compression.restoring_weight(lambda *given: given)(ctx, "grad")
        assert (seen.saved_tensors, seen.use_bias, grad) == (("x", "unpacked" if weight is X else weight), True, "grad")


@pytest.mark.parametrize("given", [{"args": (2, True)}, {"kwargs": {"size": 2}}], ids=list)
def test_an_argument_that_we_overrule_may_come_by_position_or_not_at_all(monkeypatch, given):
    def initialize(size, create_gloo_process_groups=True, *, allow_no_cuda=False, other=None):
        return seen.append((size, create_gloo_process_groups, allow_no_cuda, other)) or "result"

    seen, args, kwargs = [], given.get("args", ()), {**given.get("kwargs", {}), "other": 1}
    assert loop.allowing_no_cuda(initialize)(*args, **kwargs) == "result"
    monkeypatch.setattr(active, "_options", Options(disable_gloo_group=True))
    optimizers.building_groups(initialize)(*args, **kwargs)
    assert seen == [(2, True, True, 1), (2, False, False, 1)]


@pytest.mark.parametrize("disabled", [False, True])
def test_gloo_groups_are_asked_for_unless_either_side_declines(monkeypatch, disabled):
    monkeypatch.setattr(active, "_options", Options(disable_gloo_group=disabled))
    choose = by_release._choosing_optimizer_groups(lambda *given: given)
    assert [choose(1, 2), choose(1, 2, False)] == [(1, 2, not disabled), (1, 2, False)]
    assert by_release._without_gloo(lambda: "group")() == (None if disabled else "group")


def test_the_constructors_hand_the_same_arguments_to_our_own_modules(monkeypatch):
    monkeypatch.setattr(active, "_options", Options(moe_grouped_gemm=True, use_fused_rmsnorm=True))
    config = SimpleNamespace(**vars(CONFIG) | {"moe_token_dispatcher_type": "alltoall_seq"})
    with mock.patch("mindspeed_npu.megatron.experts.build_moe_layer") as build:
        experts.building_moe_layer("init")("layer", config, "next", keyword="last")
    build.assert_called_once_with("init", active.options(), "layer", config, "next", keyword="last")
    assert config.moe_token_dispatcher_type == "alltoall"
    norm = layernorm_linear.building_norm(None)(type, CONFIG, 6, eps=0.5)
    assert (norm.weight.shape, norm.eps) == ((6,), 0.5)
    config.normalization = "LayerNorm"
    assert layernorm_linear.building_norm(lambda *_: "stock")(type, config, 6) == "stock"


def test_a_checkpoints_parameters_are_detached_and_its_other_outputs_are_not():
    parameter, forward = torch.nn.Parameter(X), repairs.returning_no_parameter(lambda outputs: outputs)
    activation, bias, nothing = forward((hidden := parameter * 2, parameter, None))
    assert (activation is hidden, bias.requires_grad, bias.data_ptr(), nothing) == (True, False, X.data_ptr(), None)
    assert forward(hidden) is hidden


@pytest.mark.parametrize("change", [{}, {"is_expert": False}, {"explicit_expert_comm": True}, {"bias": None}], ids=str)
def test_only_an_output_that_an_expert_will_add_its_bias_to_is_copied(change):
    linear = SimpleNamespace(**{"is_expert": True, "explicit_expert_comm": False, "bias": "bias"} | change)
    output, _ = repairs.returning_own_output(lambda linear: (X, linear.bias))(linear)
    assert (output is X) == bool(change)


def test_selective_recompute_is_told_none_for_no_8_bit_floats():
    build = repairs.building_checkpoint(lambda checkpoint, fp8: (checkpoint, fp8))
    assert [build(1), build(1, False), build(1, fp8="hybrid")] == [(1, None), (1, None), (1, "hybrid")]


@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_a_zero_centred_norm_starts_as_stocks_and_adds_its_one_in_fp32(kind):
    def new(cls, config, size, eps):
        assert config == SimpleNamespace(**vars(CONFIG))
        return kind(size, eps=eps)

    switches = (
        "sequence_parallel",
        "layernorm_zero_centered_gamma",
        "persist_layer_norm",
        "memory_efficient_layer_norm",
    )
    config = SimpleNamespace(**vars(CONFIG) | dict.fromkeys(switches, True))
    norm, stock = repairs.building_norm(new)(type, config, 64, eps=0.5), kind(64, eps=0.5)
    assert all(getattr(config, name) for name in switches)
    assert all(param.sequence_parallel and not param.any() for param in norm.parameters())
    for param, stock_param in zip(norm.parameters(), stock.parameters(), strict=True):
        param.data += 2**-9
        stock_param.data += 2**-9
    x = torch.linspace(-1, 3, 64).bfloat16()
    assert torch.equal(norm.bfloat16()(x), stock(x.float()).bfloat16())


def test_0_12_is_spared_the_quantizing_of_no_parameters():
    quantize = by_release._unless_empty(lambda *given: given)
    assert [quantize([], 1), quantize([X], 1)] == [None, ([X], 1)]


@pytest.mark.parametrize(("rank", "everywhere"), [(0, False), (1, False), (1, True)])
def test_0_12_learns_the_later_releases_form_of_an_empty_gathered_state(rank, everywhere):
    buffers = [SimpleNamespace(numel_unpadded=size, param_dtype="param", grad_dtype="grad") for size in (2, 3)]
    optimizer = SimpleNamespace(buffers=buffers, data_parallel_group=SimpleNamespace(rank=lambda: rank))
    get_state = by_release._gathering_nothing(lambda optimizer: [optimizer])
    assert [each.default for each in inspect.signature(get_state).parameters.values()][1:] == [True, False, False]
    assert get_state(optimizer) == [optimizer]
    with torch.device("meta"):
        state = get_state(optimizer, False, True, everywhere)
    assert (state is None) == (rank > 0 and not everywhere)
    for index, size in enumerate((2, 3) if state else ()):
        entry = state[index]["param", "grad"]
        assert (state["buckets_coalesced"], entry.pop("numel_unpadded")) == (True, size)
        assert {key: value.tolist() for key, value in entry.items()} == dict.fromkeys(
            ("param", "exp_avg", "exp_avg_sq"), [0] * size
        )
