"""Pins the formulas of attention to code that nobody here wrote. In fp64 they agree to torch's default closeness."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import mindspeed_npu
import mindspeed_ref
from conformance.contracts.attention.cases import KINDS, Call
from conformance.contracts.attention.test_pointwise import Gating, Rotation
from conformance.differentiate import differentiate

both_packages = pytest.mark.parametrize("package", [mindspeed_ref, mindspeed_npu], ids=lambda package: package.__name__)


def assert_same_attention(case, by_head, **closeness):
    """`by_head` takes [B, N, S, D] and returns [B, S, N, V]."""

    def other(**inputs):
        return by_head(*(each.permute(1, 2, 0, 3) for each in inputs.values())).transpose(0, 1)

    ours, theirs = (differentiate(each, case.inputs(), case.upstream()) for each in (case.bind(mindspeed_ref), other))
    torch.testing.assert_close(ours, theirs, **closeness)


@pytest.mark.parametrize("kind", KINDS)
def test_attend_equals_torchs(kind):
    case = replace(KINDS[kind], dtype=torch.float64)
    terms = {"is_causal": True} if kind in ("causal", "latent") else {"attn_mask": case.visible()}
    attend = partial(F.scaled_dot_product_attention, scale=case.scale, enable_gqa=True, **terms)
    assert_same_attention(case, lambda *operands: attend(*operands).transpose(1, 2))


def test_windows_and_documents_equal_those_of_transformers():
    from transformers import masking_utils as masks
    from transformers.models.llama.modeling_llama import eager_attention_forward

    # Its softmax is always fp32.
    case = Call(dtype=torch.float32, window=(3, 0), starts=((1, 8), (13,)))
    positions = torch.tensor([[0, *range(7), *range(13)], [*range(13), *range(8)]])
    packed = masks.packed_sequence_mask_function(masks.find_packed_sequence_indices(positions))
    sees = masks.and_masks(masks.sliding_window_causal_mask_function(4), packed)
    places = torch.arange(case.keys)
    visible = sees(torch.arange(2)[:, None, None, None], 0, places[:, None], places)
    layer, bias = SimpleNamespace(num_key_value_groups=2, training=False), torch.where(visible, 0.0, -torch.inf)
    assert_same_attention(case, lambda *operands: eager_attention_forward(layer, *operands, bias, case.width**-0.5)[0])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate_equals_that_of_transformers(interleaved):
    from transformers.models.glm import modeling_glm
    from transformers.models.gpt_neox import modeling_gpt_neox

    def other(x, angles):
        doubled = torch.cat([angles, angles], -1)[:, :, 0].transpose(0, 1)
        apply = (modeling_glm if interleaved else modeling_gpt_neox).apply_rotary_pos_emb
        by_head = x.permute(1, 2, 0, 3)
        return apply(by_head, by_head, doubled.cos() * 1.25, doubled.sin() * 1.25)[0].permute(2, 0, 1, 3)

    case = Rotation(rest=3, dtype=torch.float64, interleaved=interleaved, by_sample=True, scale=1.25)
    ours, theirs = (differentiate(f, *case.tensors(), frozen=["angles"]) for f in (case.bind(mindspeed_ref), other))
    torch.testing.assert_close(ours, theirs)


def test_swiglu_equals_that_in_the_phi3_of_transformers():
    from transformers.models.phi3.modeling_phi3 import Phi3Config, Phi3MLP

    mlp = Phi3MLP(Phi3Config(hidden_size=32, intermediate_size=4))
    mlp.gate_up_proj = mlp.down_proj = torch.nn.Identity()
    tensors = Gating(dtype=torch.float64).tensors()
    torch.testing.assert_close(differentiate(mindspeed_ref.swiglu, *tensors), differentiate(lambda x: mlp(x), *tensors))


@both_packages
def test_gradcheck(package):
    call = Call(5, 2, 1, 2, 3, 2, torch.float64, window=(2, 0), starts=((1,), (3,)))
    assert torch.autograd.gradcheck(call.bind(package), [each.requires_grad_() for each in call.inputs().values()])
    for case in (Rotation((2, 1, 2), 2, 1, torch.float64, scale=1.25), Gating((2,), 3, torch.float64)):
        x, *angles = case.tensors()[0].values()
        assert torch.autograd.gradcheck(case.bind(package), [x.requires_grad_(), *(each.double() for each in angles)])
