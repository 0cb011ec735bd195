"""The models of the 950's 8-bit operators."""

import pytest
import torch

from conformance.emulator import RefusedError

pytestmark = [pytest.mark.emulator, pytest.mark.ranks(1)]
npu = torch.ops.npu
HIFLOAT8, E5M2, E4M3, E8M0, FP32 = 290, 291, 292, 293, 6
MX = {"scale_dtype": E8M0, "output_dtype": FP32}


def exact(*shape):
    """Every format holds these under a scale that is a power of two, and their products are exact."""
    return (torch.randint(-2, 3, shape) * 2.0 ** torch.randint(3, shape)).bfloat16().to("npu")


def codes(tensor):
    return tensor.view(torch.uint8).tolist()


def known_codes(subject):
    x = torch.tensor([[0, 1, -17, 19, 1e6]]).bfloat16().to("npu")
    one = torch.ones(1, device="npu")
    # 17 and 19 are ties in E4M3.
    assert npu.npu_quantize(x, one, None, torch.float8_e4m3fn, -1).cpu().tolist() == [[0, 1, -16, 20, 448]]
    assert npu.npu_quantize(x, one * 2, None, torch.float8_e5m2, -1).cpu().tolist() == [[0, 0.5, -8, 10, 57344]]
    y, scale = npu.npu_dynamic_quant(x[:, :2] * 7, dst_type=E4M3, quant_mode="pertensor")
    assert (y.cpu().tolist(), scale.tolist()) == ([[0, 448]], [2**-6])

    blocks = torch.tensor([0, 3, torch.inf]).repeat_interleave(32)[None].bfloat16().to("npu")
    y, scale = npu.npu_dynamic_mx_quant(blocks, dst_type=E4M3)
    assert codes(scale) == [[[0, 127 + 1 - 8], [255, 0]]]
    assert y.cpu().float()[0, :64:32].tolist() == [0, 384]
    rows, by_row = x[:, 1:3].expand(2, 2).contiguous(), torch.tensor([[1], [2]]).bfloat16().to("npu")
    codes_by_row = npu.npu_quantize(rows, by_row, None, torch.qint8, -2, False)
    assert npu.npu_format_cast(codes_by_row, 29).tolist() == [[1, -17], [2, -34]]
    with pytest.raises(RefusedError, match="round_mode"):
        npu.npu_dynamic_block_quant(x, dst_type=HIFLOAT8)
    with pytest.raises(RefusedError, match="a2 and a3"):
        npu.npu_hans_encode(x, out=[x] * 4)


def dense_matmuls(subject):
    x, weight = exact(130, 160), exact(160, 136)
    expected = x.float() @ weight.float()

    x1, scale1 = npu.npu_dynamic_mx_quant(x, dst_type=E5M2)
    _, _, x2, scale2 = npu.npu_dynamic_mx_quant_with_dual_axis(weight, dst_type=E4M3)
    options = {"pertoken_scale": scale1, "group_sizes": [1, 1, 32], **MX}
    assert torch.equal(npu.npu_quant_matmul(x1, x2, scale2, pertoken_scale_dtype=E8M0, **options), expected)
    with pytest.raises(RuntimeError):
        npu.npu_quant_matmul(x1, x2, scale2, **options)

    x1, scale1 = npu.npu_dynamic_mx_quant(x.T.contiguous(), dst_type=E4M3, axis=0)
    options = {"x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
    total = npu.npu_add_quant_matmul_(expected.clone(), x1.T, x2, scale2, x1_scale=scale1.transpose(0, 1), **options)
    assert torch.equal(total, 2 * expected)

    x1, scale1 = npu.npu_dynamic_block_quant(x, dst_type=E4M3, dst_type_max=256)
    x2, scale2 = npu.npu_dynamic_block_quant(weight, dst_type=E4M3, row_block_size=128, dst_type_max=256)
    options = {"pertoken_scale": scale1, "group_sizes": [1, 128, 128], "output_dtype": FP32}
    assert torch.equal(npu.npu_quant_matmul(x1, x2, scale2, **options), expected)

    x1, scale1 = npu.npu_dynamic_quant(x, dst_type=HIFLOAT8, dst_type_max=16)
    x2, scale2 = npu.npu_dynamic_quant(weight, dst_type=HIFLOAT8, quant_mode="pertensor", dst_type_max=4)
    options = {"pertoken_scale": scale1, "x1_dtype": HIFLOAT8, "x2_dtype": HIFLOAT8, "output_dtype": FP32}
    assert torch.equal(npu.npu_quant_matmul(x1, x2, scale2, **options), expected)


def grouped_matmuls(subject):
    x, weight, dy, ends = exact(140, 96), exact(3, 96, 8), exact(140, 8), torch.tensor([70, 70, 140], device="npu")
    options = {"group_list": ends, "split_item": 3, "per_token_scale_dtype": E8M0, **MX}

    x1, scale1 = npu.npu_dynamic_mx_quant(x, dst_type=E4M3)
    x2, scale2 = npu.npu_dynamic_mx_quant(weight, dst_type=E4M3, axis=-2)
    (y,) = npu.npu_grouped_matmul([x1], [x2], scale=[scale2], per_token_scale=[scale1], group_type=0, **options)
    x, weight = x.float(), weight.float()
    assert torch.equal(y, torch.cat([x[:70] @ weight[0], x[70:] @ weight[2]]))

    x1, scale1 = npu.npu_grouped_dynamic_mx_quant(x.bfloat16(), ends.int(), dst_type=E4M3)
    x2, scale2 = npu.npu_grouped_dynamic_mx_quant(dy, ends.int(), dst_type=E5M2)
    assert [row[0][0] == 255 for row in codes(scale1)] == [False, False, True, False, False]
    expected = torch.stack([x[rows].T @ dy[rows].float() for rows in (slice(70), slice(0), slice(70, 140))])
    x1, scale1 = x1.T, scale1.transpose(0, 1)
    (dw,) = npu.npu_grouped_matmul([x1], [x2], scale=[scale2], per_token_scale=[scale1], group_type=2, **options)
    assert torch.equal(dw, expected)
    npu.npu_add_quant_gmm_(dw, x1, x2, scale2, ends, x1_scale=scale1, x1_scale_dtype=E8M0, x2_scale_dtype=E8M0)
    assert torch.equal(dw, 2 * expected)


@pytest.mark.parametrize("task", [known_codes, dense_matmuls, grouped_matmuls])
def test_on_the_950(on_chip, task):
    on_chip("950").run(task)
