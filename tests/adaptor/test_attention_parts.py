"""The decisions of flash attention and of fused rotary that no result shows."""

from types import SimpleNamespace

import torch

from mindspeed_npu.megatron.attention import fusions
from mindspeed_npu.megatron.attention.masks import is_plainly_causal


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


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


def test_a_layer_that_asks_again_has_the_mask_read_again():
    mask, layer = future(3), torch.nn.Identity()
    assert is_plainly_causal(mask, 3, layer)
    # As a broadcast does, this leaves the version as it is.
    mask.data[2, 0] = True
    assert not is_plainly_causal(mask.detach(), 3, layer)


def test_only_fixed_angles_of_a_marked_attention_are_fused():
    x, angles = torch.ones(2, 1, 1, 4), torch.zeros(2, 1, 1, 4)
    rotate = fusions.fusing_rotary(lambda *_: None)
    forward = fusions.marking_rotary(lambda layer, angles: rotate(x, angles))
    assert torch.equal(forward(SimpleNamespace(fuses_rotary=True), angles), x)
    assert forward(SimpleNamespace(fuses_rotary=True), angles.clone().requires_grad_()) is None
    assert forward(SimpleNamespace(), angles) is rotate(x, angles) is None
