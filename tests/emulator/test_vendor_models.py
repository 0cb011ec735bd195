"""The models of the vendor's operators, against torch's formulas and the documented limits."""

import pytest
import torch
from torch.nn import functional

from conformance.compare import assert_identical
from conformance.emulator import RefusedError

pytestmark = pytest.mark.emulator
npu = torch.ops.npu


def integers(*shape, dtype=torch.bfloat16):
    """Their products are exact."""
    return torch.randint(-3, 4, shape).to(dtype).to("npu")


def totals(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device="npu")


@pytest.fixture(autouse=True)
def seeded(subject):
    """`subject` seeds the generator."""


def rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def mixed(tokens, probs):
    permuted, places = npu.npu_moe_token_permute(tokens, totals([2, 0], [0, 1], [2, 1]))
    assert places.tolist() == [4, 0, 1, 2, 5, 3]
    return npu.npu_moe_token_unpermute(permuted * torch.arange(6.0, device="npu")[:, None], places, probs)


@pytest.mark.parametrize(
    ("vendor", "formula", "shapes"),
    [
        (
            lambda x, gamma: npu.npu_rms_norm(x, gamma, 0.1)[0],
            lambda x, gamma: functional.rms_norm(x, gamma.shape, gamma, 0.1),
            [(3, 4, 5), (4, 5)],
        ),
        (lambda x: npu.npu_swiglu(x, 0), lambda x: functional.silu(x[:2]) * x[2:], [(4, 3)]),
        (
            lambda x, a, b: npu.npu_rotary_mul(x, a.cos(), b.sin()),
            lambda x, a, b: rotated(x, a.cos(), b.sin()),
            [(2, 3, 2, 8), (1, 3, 1, 8), (1, 3, 1, 8)],
        ),
        (
            mixed,
            lambda tokens, probs: tokens * (probs * torch.tensor([[4, 0], [1, 2], [5, 3]])).sum(1, keepdim=True),
            [(3, 4), (3, 2)],
        ),
    ],
)
def test_differentiable_operators_follow_their_formulas(vendor, formula, shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected, actual = formula(*inputs), vendor(*[each.to("npu") for each in inputs]).cpu()
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, inputs, grad)], [expected, *torch.autograd.grad(expected, inputs, grad)]
    )


def grouped(x, weight, group_list, group_type=0, **options):
    return npu.npu_grouped_matmul([x], [weight], group_list=group_list, split_item=3, group_type=group_type, **options)[
        0
    ]


def test_grouped_matmul_in_its_three_forms():
    x, weight, dy, ends = integers(5, 4), integers(3, 4, 2), integers(5, 2), totals(2, 2, 5)
    assert torch.equal(grouped(x, weight, ends), torch.cat([x[:2] @ weight[0], x[2:] @ weight[2]]))
    assert torch.equal(grouped(x, weight, totals(2, 0, 3), group_list_type=1), grouped(x, weight, ends))
    assert torch.equal(grouped(dy, weight.mT, ends), torch.cat([dy[:2] @ weight[0].T, dy[2:] @ weight[2].T]))
    gradients = torch.stack([x[:2].T @ dy[:2], x.new_zeros(4, 2), x[2:].T @ dy[2:]])
    assert torch.equal(grouped(x.T, dy, ends, 2), gradients)
    for add in (npu.npu_grouped_matmul_add_, npu.npu_grouped_matmul_add):
        total = torch.ones(12, 2, device="npu")
        assert torch.equal(add(total, x, dy, ends), total)
        assert torch.equal(total.view(3, 4, 2), gradients.float() + 1)


def test_a_weight_gradient_of_no_rows_stays_unwritten():
    assert grouped(integers(0, 4).T, integers(0, 2), totals(0, 0), 2).isnan().all()


def test_adamw_takes_the_previous_steps_powers():
    expected = torch.randn(9, requires_grad=True)
    state = (expected.detach().to("npu"), torch.zeros(9, device="npu"), torch.zeros(9, device="npu"))
    optimizer = torch.optim.AdamW([expected], lr=0.1, betas=(0.5, 0.75), eps=0.01, weight_decay=0.5)
    for step in range(3):
        expected.grad = torch.randn(9)
        optimizer.step()
        scalars = (0.5**step, 0.75**step, 0.1, 0.5, 0.5, 0.75, 0.01)
        npu.npu_apply_adam_w(*scalars, expected.grad.to("npu"), None, False, False, out=state)
    torch.testing.assert_close(state[0].cpu(), expected.detach())


def hans_buffers(x, fixed_bytes, spare=0):
    n, width = x.numel(), x.element_size()
    var_bytes = n + n // 64 + 8448 * (n // 32768) + 512 - fixed_bytes + spare
    sizes = (n * (width - 1), fixed_bytes, var_bytes)
    return torch.zeros(256, dtype=torch.int32, device="npu"), *(x.new_empty(size // width) for size in sizes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("statistic", [True, False])
def test_hans_returns_every_bit_pattern(dtype, statistic):
    x = torch.randint(256, (32832 * dtype.itemsize,), dtype=torch.uint8).view(dtype).to("npu")
    pdf, *buffers = npu.npu_hans_encode(x, statistic, out=hans_buffers(x, 512, spare=3))
    assert pdf.sum() == (len(x) if statistic else 0)
    assert_identical("decoded", npu.npu_hans_decode(*buffers, pdf, out=torch.empty_like(x)), x)


def test_hans_spills_only_what_does_not_fit_and_depends_on_its_table():
    x = torch.randn(32768).bfloat16().to("npu")
    for fixed_bytes, spills in ((24576, False), (4096, True)):
        pdf, mantissa, fixed, var = npu.npu_hans_encode(x, True, out=hans_buffers(x, fixed_bytes))
        assert (var.view(torch.int16) != -1).any() == spills
    assert not torch.equal(npu.npu_hans_decode(mantissa, fixed, var, pdf.flip(0), out=torch.empty_like(x)), x)


def encode(count, **sizes):
    x = integers(count)
    return npu.npu_hans_encode(x, True, sizes.pop("reshuff", False), out=hans_buffers(x, **sizes))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: npu.npu_rms_norm(integers(4), integers(4)), "2 to 8 axes"),
        (lambda: npu.npu_rms_norm(integers(2, 4, dtype=torch.float32), integers(4)), "gamma must be"),
        (lambda: npu.npu_swiglu(integers(0, 4)), "empty"),
        (lambda: npu.npu_swiglu(integers(4, 4).T), "contiguous"),
        (lambda: npu.npu_swiglu(integers(2, 3)), "even"),
        (lambda: grouped(integers(4, 3), integers(2, 4, 2), totals(1, 4)), "K = 3"),
        (lambda: grouped(integers(4, 4), integers(2, 4, 2), totals(1, 3)), "cover 4 rows"),
        (lambda: grouped(integers(4, 4), integers(2, 4, 2), totals(5, 4)), "negative"),
        (lambda: grouped(integers(4, 4), integers(2, 4, 2), totals(1, 4, dtype=torch.int32)), "int64"),
        (lambda: grouped(integers(4, 4), integers(1, 4, 2), totals(4), group_list_type=1), "single count"),
        (lambda: grouped(integers(4, 4), integers(2, 4, 2).half(), totals(1, 4)), "each operand"),
        (lambda: grouped(integers(4, 4).T, integers(2, 4, 2), totals(1, 4)), "not be transposed"),
        (lambda: grouped(integers(4, 4), integers(4, 2), totals(1, 4), 2), "transposed view"),
        (lambda: grouped(integers(1, 1), integers(1, 1, 65536), totals(1)), "65535"),
        (lambda: grouped(integers(1, 1), integers(1025, 1, 1), totals(*[1] * 1025)), "1024"),
        (
            lambda: npu.npu_grouped_matmul_add_(
                integers(4, 2).float(), integers(4, 2), integers(4, 2), totals(1, 3), group_list_type=1
            ),
            "cover 4 rows",
        ),
        (lambda: integers(2, 2).float().addmm_(integers(2, 2), integers(2, 2)), "950"),
        (lambda: encode(32704, fixed_bytes=512), "32768"),
        (lambda: encode(32770, fixed_bytes=512), "multiple of 64"),
        (lambda: encode(32768, fixed_bytes=510), "512"),
        (lambda: encode(32768, fixed_bytes=512, spare=-2), "fixed and var must hold 42240"),
        (lambda: encode(32768, fixed_bytes=512, reshuff=True), "fixed must hold 42240"),
        (lambda: npu.npu_dynamic_mx_quant(integers(2, 64), dst_type=292), "950"),
    ],
)
def test_documented_limits_are_refused(monkeypatch, call, reason):
    monkeypatch.setattr("conformance.emulator.chips._settled", "a2")
    with pytest.raises(RefusedError, match=reason):
        call()
