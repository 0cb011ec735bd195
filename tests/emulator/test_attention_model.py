"""The model of `npu_fusion_attention` has the vendor's layouts and its traps."""

import pytest
import torch

from conformance.emulator import RefusedError

pytestmark = [pytest.mark.emulator, pytest.mark.usefixtures("subject")]


def attend(query, key, value, ends, key_ends=None, **options):
    import torch_npu

    operands = (each.to("npu") for each in (query, key, value))
    lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": key_ends or ends}
    return [each.cpu() for each in torch_npu.npu_fusion_attention(*operands, 2, "TND", **lengths, **options)[:3]]


def compressed():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to("npu")


def test_packed_statistics_lie_head_first_in_each_sequence_unless_asked_otherwise():
    query, key, value = torch.randn(5, 2, 4), torch.randn(7, 2, 4), torch.randn(7, 2, 3)
    pieces = zip(query.split([2, 3]), key.split([4, 3]), strict=True)
    expected = [torch.einsum("snd,knd->nsk", *piece).logsumexp(-1) for piece in pieces]
    for layout, stored in (("", [each.flatten() for each in expected]), ("TND", [each.T for each in expected])):
        output, largest, total = attend(query, key, value, [2, 5], [4, 7], softmax_layout=layout)
        assert output.shape == (5, 2, 3)
        torch.testing.assert_close(largest + total.log(), torch.cat(stored).view(5, 2, 1).expand(-1, -1, 8))


def test_a_mode_acts_only_with_the_compressed_mask():
    zeros, values = torch.zeros(4, 2, 4), torch.eye(4)[:, None].repeat(1, 2, 1)

    def seen(**options):
        return (attend(zeros, zeros, values, [1, 4], **options)[0][:, 0] > 0).sum(1).tolist()

    assert seen(sparse_mode=3) == [1, 3, 3, 3]
    assert seen(sparse_mode=3, atten_mask=compressed()) == [1, 1, 2, 3]
    assert seen(sparse_mode=4, atten_mask=compressed(), pre_tockens=1, next_tockens=0) == [1, 1, 2, 2]


def test_what_the_vendor_excludes_is_refused():
    x = torch.zeros(1025, 2, 4)
    calls = {
        "shape": lambda: attend(x, x, x, [1025], sparse_mode=3, atten_mask=compressed()[:1025, :1025].contiguous()),
        "above the diagonal": lambda: attend(x, x, x, [1025], sparse_mode=3, atten_mask=~compressed()),
        "1 to 1024 lengths": lambda: attend(x, x, x, list(range(1, 1026))),
        "cumulative": lambda: attend(x, x, x, [1000, 25]),
        "must see a key": lambda: attend(x[:3], x[:2], x[:2], [3], [2], sparse_mode=3, atten_mask=compressed()),
        "Dv <= Dk": lambda: attend(x[..., :2], x[..., :2], x, [1025]),
    }
    for cause, call in calls.items():
        with pytest.raises(RefusedError, match=cause):
            call()


def test_the_dropout_mask_can_be_drawn_apart_and_given():
    import torch_npu

    zeros, values = torch.zeros(1, 2, 8, 8).to("npu"), torch.eye(8).expand(1, 2, 8, 8).contiguous().to("npu")
    drawn, *_, seed, offset, count = torch_npu.npu_fusion_attention(zeros, zeros, values, 2, "BNSD", keep_prob=0.5)
    mask = torch_npu._npu_dropout_gen_mask(zeros + 1, [count], p=0.5, seed=seed, offset=offset)
    options = {"keep_prob": 0.5, "dropout_mask": mask, "seed": seed, "offset": offset}
    assert 32 < drawn.count_nonzero() < 96
    assert torch.equal(torch_npu.npu_fusion_attention(zeros, zeros, values, 2, "BNSD", **options)[0], drawn)


def test_the_masked_softmax_and_its_gradient():
    import torch_npu

    x, dy = torch.randn(2, 1, 32, 32).to("npu").requires_grad_(), torch.randn(2, 1, 32, 32).to("npu")
    mask = compressed()[None, None, :32, :32].contiguous()
    y, expected = (
        torch_npu.npu_scaled_masked_softmax(x, mask, 0.5, True),
        (x / 2).masked_fill(mask, -torch.inf).softmax(-1),
    )
    torch.testing.assert_close((y, *torch.autograd.grad(y, x, dy)), (expected, *torch.autograd.grad(expected, x, dy)))
