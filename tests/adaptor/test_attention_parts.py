"""The decisions of flash attention and of the small fusions, each alone."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from mindspeed_npu.backends import attention as kernels
from mindspeed_npu.backends.attention import portable
from mindspeed_npu.megatron.attention import flash as attention
from mindspeed_npu.megatron.attention import fusions
from mindspeed_npu.megatron.attention.masks import is_plainly_causal, visible_in_window

CAUSAL, PADDING = AttnMaskType.causal, AttnMaskType.padding


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def flash(kind=CAUSAL, window=None, dropout=0.0):
    layer = attention.FlashAttention.__new__(attention.FlashAttention)
    torch.nn.Module.__init__(layer)
    layer.attn_mask_type, layer.softmax_scale, layer.attention_dropout = kind, 0.5, torch.nn.Dropout(dropout)
    layer.scale_mask_softmax = SimpleNamespace(scale=None, **({"window_size": window} if window else {}))
    return layer


@pytest.mark.parametrize(("queries", "keys", "window"), [(5, 5, (1, 0)), (2, 5, (2, 1)), (1, 4, (0, 0))])
def test_a_window_lies_around_each_query_counted_from_the_last_key(queries, keys, window):
    expected = [[-window[0] <= key - own <= window[1] for key in range(keys)] for own in range(keys - queries, keys)]
    with torch.device("meta"):
        assert visible_in_window(queries, keys, window, torch.device("cpu")).tolist() == [[expected]]


@pytest.mark.parametrize(
    ("layer", "queries", "mask", "visible", "causal"),
    [
        (flash(), 3, None, None, True),
        (flash(), 1, None, None, False),
        (flash(PADDING), 3, None, None, False),
        (flash(PADDING), 3, future(3)[None, None], None, True),
        (flash(), 3, future(3).T, ~future(3).T, False),
        (flash(), 2, future(3)[:1], ~future(3)[[0, 0]], False),
        (flash(window=(0, 0)), 3, future(3), torch.eye(3, dtype=torch.bool), False),
    ],
)
def test_the_kernel_gets_a_mask_only_where_causality_does_not_say_it_all(layer, queries, mask, visible, causal):
    found, is_causal = layer._visibility(torch.ones(queries), torch.ones(3), mask)
    assert is_causal == causal
    assert found is None if visible is None else found.tolist() == [[visible.tolist()]]


def test_two_queries_are_causal_and_need_a_mask_on_other_keys():
    assert flash()._visibility(torch.ones(2), torch.ones(2), None) == (None, True)
    with pytest.raises(ValueError, match="needs an attention_mask"):
        flash()._visibility(torch.ones(2), torch.ones(3), None)


def test_a_finding_on_a_mask_serves_other_layers_until_the_mask_or_its_view_changes():
    masks, askers = torch.stack([future(3), ~future(3)]), (torch.nn.Identity() for _ in range(9))
    assert is_plainly_causal(masks[0], 3, next(askers))
    masks[0].data.fill_(False)
    assert is_plainly_causal(masks[0], 3, next(askers))
    for other_view in (masks[1], masks[0].T, masks[:1]):
        masks[0] = future(3)
        assert is_plainly_causal(masks[0], 3, next(askers))
        assert is_plainly_causal(other_view, 3, next(askers)) == (other_view.dim() == 3)
    with torch.inference_mode():
        assert is_plainly_causal(future(2), 2, next(askers))
    assert not is_plainly_causal(future(2), 3, None)


def packing(starts=(0, 2, 2, 5), key_starts=None, padded=None, qkv_format="thd"):
    padded = padded and torch.tensor(padded)
    lengths = {"cu_seqlens_q": torch.tensor(starts), "cu_seqlens_kv": torch.tensor(key_starts or starts)}
    return SimpleNamespace(qkv_format=qkv_format, cu_seqlens_q_padded=padded, cu_seqlens_kv_padded=padded, **lengths)


def test_packed_lengths_count_the_padding_and_leave_out_empty_sequences():
    assert flash()._packed_lengths(torch.ones(5), future(5), packing()) == [2, 3]
    assert flash()._packed_lengths(torch.ones(5), None, packing(padded=(0, 4, 5))) == [4, 1]


@pytest.mark.parametrize(
    ("layer", "mask", "packed"),
    [
        (flash(), None, packing(qkv_format="sbhd")),
        (flash(PADDING), None, packing()),
        (flash(), ~future(5), packing()),
        (flash(), None, packing(key_starts=(0, 5))),
        *((flash(), None, packing(starts)) for starts in ((1, 5), (0, 4), (0, 3, 2, 5))),
    ],
)
def test_each_flaw_of_a_packing_is_refused_alone(layer, mask, packed):
    with pytest.raises(ValueError, match=r"^use_flash_attn \(--use-flash-attn\)"):
        layer._packed_lengths(torch.ones(5), mask, packed)


def test_dropout_is_off_in_evaluation_and_the_kernel_keeps_no_view_of_the_projection():
    layer, projected = flash(dropout=0.25), torch.ones(3, 1, 2, 12)
    with mock.patch.object(kernels, "attend", side_effect=lambda query, *_: query) as attend:
        for mode in (layer.train, layer.eval):
            assert mode()._attend(*projected.chunk(3, -1), None).shape == (3, 1, 8)
    assert [call.args[3:] for call in attend.call_args_list] == [(None, True, 0.5, 0.25), (None, True, 0.5, 0.0)]
    assert {each.untyped_storage().nbytes() for each in attend.call_args.args[:3]} == {projected.nbytes // 3}


def test_adapting_twice_changes_nothing_and_a_foreign_attention_is_named(caplog):
    own = type("Own", (DotProductAttention,), {})
    ours = attention._flashing(own)
    assert (ours.__name__, attention._flashing(ours)) == ("Own", ours)
    attention.adapt(type("Foreign", (torch.nn.Module,), {})())
    assert ["--use-flash-attn" in message and "Foreign" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(("dropout", "runs"), [(0.0, 1), (0.5, 2)])
def test_attention_is_rerun_only_where_torch_has_no_fused_kernel(dropout, runs):
    query, key = torch.ones(1, 4, 3, 8, requires_grad=True), torch.ones(1, 2, 3, 8)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attend:
        portable.attend(query, key, key, None, True, 1.0, dropout).sum().backward()
    assert attend.call_count == runs


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"gated_linear_unit": False},
        {"activation_func": F.gelu},
        {"activation_func_clamp_value": 0.0},
        {"glu_linear_offset": 1},
    ],
    ids=list,
)
def test_only_a_plain_swiglu_is_fused_and_any_other_is_announced(caplog, change):
    fusions._warn_no_swiglu.cache_clear()
    config = SimpleNamespace(**{"gated_linear_unit": True, "activation_func": F.silu} | change)
    assert fusions.has_plain_swiglu(config) == (not change)
    assert ["--use-fused-swiglu" in message for message in caplog.messages] == [True] * bool(change)


def test_the_fused_mlp_is_stocks_with_an_ungated_activation():
    switches = ("gated_linear_unit", "bias_activation_fusion", "use_te_activation_func", "add_bias_linear")
    mlp = SimpleNamespace(fuses_swiglu=True, config=SimpleNamespace(**dict.fromkeys(switches, True)))
    seen = fusions.fusing_swiglu(lambda mlp: mlp)(mlp)
    assert [getattr(seen.config, name) for name in switches] == [False, False, False, True]
    assert seen.activation_func(torch.ones(0, 3, 8)).shape == (0, 3, 4)
    x = torch.linspace(-2, 2, 24).view(2, 3, 4)
    torch.testing.assert_close(seen.activation_func(x), F.silu(x[..., :2]) * x[..., 2:])


@pytest.mark.parametrize(
    ("args", "kwargs", "is_fused"),
    [
        ((), {}, True),
        ((), {"cu_seqlens": None, "mscale": 1.0}, True),
        ((None,), {}, False),
        ((), {"cu_seqlens": 1}, False),
        ((), {"mscale": 2.0}, False),
    ],
)
def test_only_plain_rotary_positions_of_a_marked_attention_are_fused(args, kwargs, is_fused):
    x, angles, config = torch.ones(2, 1, 1, 4), torch.zeros(2, 1, 1, 4), SimpleNamespace(rotary_interleaved=False)
    rotate = fusions.fusing_rotary(lambda *_, **__: None)
    forward = fusions.marking_rotary(lambda layer, angles: rotate(x, angles, config, *args, **kwargs))
    assert (forward(SimpleNamespace(fuses_rotary=True), angles) is not None) == is_fused
    assert forward(SimpleNamespace(fuses_rotary=True), angles.clone().requires_grad_()) is None
    assert forward(SimpleNamespace(), angles) is rotate(x, angles, config) is None
