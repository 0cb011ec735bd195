"""Each stand-in against a plain formula, or torch's own operator, on the device of the run."""

import io

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from conformance.against.extensions import Extension


@pytest.fixture
def randn(subject):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, generator=generator).to(subject.device, dtype)


def call(name, *args, **kwargs):
    return getattr(Extension(name), name)(*args, **kwargs)


@pytest.mark.parametrize(
    ("groups", "kind"), [([2, 2, 5], 0), (torch.tensor([2, 2, 5]), 0), (torch.tensor([2, 0, 3]), 1)]
)
def test_grouped_matmul(randn, groups, kind):
    x, weight, bias, dy = randn(5, 4).requires_grad_(), randn(3, 4, 6).requires_grad_(), randn(3, 6), randn(5, 6)
    experts = [0, 0, 2, 2, 2]
    y = torch.stack([row @ weight[expert] + bias[expert] for row, expert in zip(x, experts, strict=True)])
    dx, dw = torch.autograd.grad(y, (x, weight), dy)
    gmm = Extension("grouped_matmul")
    assert_close(gmm.npu_gmm([x], [weight], [bias], groups, 0, kind), [y])
    assert_close(gmm.npu_gmm_backward([dy], [x], [weight], groups, kind), ([dx], [dw], []))
    assert_close(gmm.npu_gmm_backward_fusion([dy], [weight], groups, kind), ([dx], [], []))
    with pytest.raises(RuntimeError, match="rising order"):
        gmm.npu_gmm([x], [weight], [], [2, 0, 3], 0, 0)


def test_matmuls_add_to_float32(randn):
    x, dy, total = randn(5, 4, dtype=torch.bfloat16), randn(5, 6, dtype=torch.bfloat16), randn(8, 6)
    outer = x.float()[:, :, None] * dy.float()[:, None]
    expected = total + torch.cat([outer[:2].sum(0) + outer.sum(0), outer[2:].sum(0)])
    call("npu_groupmatmul_add_fp32", x, dy, torch.tensor([2, 5]), total)
    call("npu_matmul_add_fp32", x, dy, total[:4])
    assert_close(total, expected)


def test_a_moved_storage_takes_its_views_along_and_can_be_saved(randn):
    whole, moved, alone = randn(8), randn(4, dtype=torch.bfloat16), randn(2)
    view, reuse = moved[2:], Extension("algorithm").reuse_data_ptr
    reuse(moved, whole, 6)
    reuse(alone, whole, 1)
    whole.copy_(randn(8))
    halves = whole.cpu().view(torch.int16)
    assert_close(
        [each.cpu().view(torch.int16) for each in (moved, view, alone)], [halves[6:10], halves[8:10], halves[2:6]]
    )
    torch.save([whole, moved], io.BytesIO())
    with pytest.raises(RuntimeError, match="do not fit"):
        reuse(moved, whole, 13)


@pytest.mark.parametrize(("mode", "real", "imaginary"), [(0, [0, 1, 2], [3, 4, 5]), (1, [0, 2, 4], [1, 3, 5])])
def test_rotary_embedding_turns_each_pair(randn, mode, real, imaginary):
    x, angle = randn(3, 2, 2, 6), randn(3, 1, 1, 3)
    angles = angle.repeat_interleave(2, -1) if mode else angle.repeat(1, 1, 1, 2)
    y = call("npu_rotary_position_embedding", x, angles.cos(), angles.sin(), mode)
    before, after = (torch.complex(each.cpu()[..., real], each.cpu()[..., imaginary]) for each in (x, y))
    assert_close(after, before * (1j * angle.cpu()).exp())


def test_norms_and_swiglu(randn):
    x, residual, weight, bias, rows = randn(2, 3, 8), randn(2, 3, 8), randn(8), randn(8), randn(2, 3)
    assert_close(call("swiglu", x), x[..., :4] * x[..., :4].sigmoid() * x[..., 4:])
    assert_close(call("rms_norm", x, weight, 0.1), functional.rms_norm(x, [8], weight, 0.1))
    for is_rms in (False, True):
        flags = (True, False, is_rms, True)
        y, total, kept = call("npu_dropout_add_layer_norm", x, weight, residual, bias, rows, bias, 0.25, 0.1, *flags)
        assert 24 < kept.sum() < 48
        assert_close(total, x * rows[..., None] * bias * kept / 0.75 + residual)
        centred = total if is_rms else total - total.mean(-1, keepdim=True)
        assert_close(y, functional.rms_norm(centred, [8], weight, 0.1) + (0 if is_rms else bias))


def test_permute_and_unpermute(randn):
    tokens, probs = randn(3, 4, dtype=torch.bfloat16).requires_grad_(), randn(3, 2, dtype=torch.bfloat16)
    experts = torch.tensor([[2, 0], [0, 1], [1, 2]], device=tokens.device)
    for kept, weights in ((0, probs), (5, probs * probs.new_tensor([[1, 1], [1, 1], [1, 0]]))):
        rows, places = call("npu_moe_token_permute", tokens, experts, kept)
        assert torch.equal(rows, tokens[[0, 1, 1, 2, 0, 2][: kept or 6]])
        y, each = call("npu_moe_token_unpermute", rows, places, probs), weights.float().sum(1, keepdim=True)
        assert_close(y, (tokens * each).bfloat16())
        assert_close(torch.autograd.grad(y.sum(), tokens)[0], each.expand(3, 4).bfloat16())
    with pytest.raises(RuntimeError, match="bfloat16"):
        call("npu_moe_token_permute", tokens.float(), experts)


@pytest.mark.parametrize("variant", ["plain", "amsgrad", "maximize", "average", "average with L2"])
def test_adam_steps_are_torchs(randn, variant):
    ours = randn(6)
    theirs, average, expected = ours.cpu().clone(), ours.clone(), ours.cpu().clone()
    m, v, most = (torch.zeros_like(ours) for _ in range(3))
    flags = {name: variant == name for name in ("amsgrad", "maximize")}
    optimizer = (torch.optim.Adam if "L2" in variant else torch.optim.AdamW)(
        [theirs], 0.1, (0.8, 0.9), 0.01, 0.3, **flags
    )
    for step in torch.arange(1, 4):
        grad = randn(6) / step.item() ** 3
        theirs.grad = grad.cpu()
        optimizer.step()
        if "average" in variant:
            mode = int("L2" not in variant)
            call(
                "npu_apply_fused_ema_adamw", grad, ours, m, v, average, step, 0.1, 0.75, 0.8, 0.9, 0.01, mode, True, 0.3
            )
            assert_close(average.cpu(), expected.lerp_(theirs, 0.25))
        else:
            call("npu_apply_fused_adamw_v2", ours, grad, m, v, most, step, 0.1, 0.8, 0.9, 0.3, 0.01, *flags.values())
        assert_close(ours.cpu(), theirs)


@pytest.mark.parametrize("layout", ["SBH", "TND"])
def test_ring_attention_merges_two_sets_of_keys(randn, layout):
    scores, values = randn(1, 2, 5, 6), randn(1, 2, 6, 4)

    def attend(keys):
        seen = scores[..., keys]
        output, largest = (seen.softmax(-1) @ values[:, :, keys]).permute(2, 0, 1, 3), seen.amax(-1, keepdim=True)
        statistics = [each.expand(-1, -1, -1, 8) for each in (largest, (seen - largest).exp().sum(-1, keepdim=True))]
        if layout == "SBH":
            return [output.flatten(2), *statistics]
        packed = (torch.cat([part.reshape(-1, 8) for part in each.split([2, 3], 2)]) for each in statistics)
        return [output[:, 0], *(each.view(5, 2, 8) for each in packed)]

    merged = call("npu_ring_attention_update", *attend(slice(2)), *attend(slice(2, 6)), torch.tensor([0, 2, 5]), layout)
    assert_close(merged, attend(slice(6)))


@pytest.mark.emulator
@pytest.mark.parametrize("kind", [None, 0, 1, 2, 3])
def test_fused_attention_with_each_kind_of_position_bias(randn, kind):
    q, k, v = operands = [randn(2, 3, 4, 8).requires_grad_() for _ in range(3)]
    dy, pse = randn(2, 3, 4, 8), None if kind is None else randn(3).abs() if kind > 1 else randn(1, 3, 4, 4)
    mask = torch.ones(4, 4, dtype=torch.bool).triu(1).to(q.device)
    distance = (torch.arange(5, 9)[:, None] - torch.arange(2, 6)).abs().to(q.device)
    bias = (
        0 if kind is None else pse * (1, 0.5)[kind] if kind < 2 else -pse[:, None, None] * distance ** (1 / (kind - 1))
    )
    expected = (q @ k.mT * 0.5 + bias).masked_fill(mask, -torch.inf).softmax(-1) @ v
    fused, given, band = Extension("fusion_attention_v2"), (3, "BNSD", pse, None, mask), (0.5, 1.0, 4, 0, 0)
    last = (None, None, None, 0, True, False, 1 if kind is None else kind, [5], [2])
    y, *statistics, seed, offset, count = fused.npu_fusion_attention_v2(q, k, v, *given, *band, *last)
    *gradients, _ = fused.npu_fusion_attention_grad_v2(
        q, k, v, dy, *given, *statistics, y, *band, seed, offset, count, *last
    )
    assert_close([y, *gradients], [expected, *torch.autograd.grad(expected, operands, dy)])
