"""The compiled kernels check no bounds, so here their operands end where memory does. A stray access would crash."""

import ctypes
import mmap
from itertools import product

import pytest
import torch

from conformance.compare import assert_identical
from conformance.differentiate import poisoned_memory
from conformance.strategies import Fill
from mindspeed_npu.backends import experts, kernel_usage, linear, masters, norm, portable_only
from mindspeed_npu.backends.experts.cpu import grouped

BF16 = torch.bfloat16
with_compiled_matmul = pytest.mark.usefixtures("compiled_matmul")


def fenced(tensor):
    """A copy that an inaccessible page follows."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + size), mmap.PAGESIZE, 0)
    return whole[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def integers(*shape, dtype=BF16):
    return fenced(Fill().make(shape, dtype, salt=sum(shape)).round())


def assert_matmuls_are_exact(counts, depth, width):
    x, grad, groups = integers(sum(counts), depth), integers(sum(counts), width), experts.Groups(torch.tensor(counts))
    weight, main_grad = integers(len(counts), depth, width), integers(len(counts), depth, width, dtype=torch.float32)

    def products(x, grad, weight, main_grad):
        experts.accumulate_wgrad(x, grad, groups, main_grad)
        forward, dgrad = experts.matmul(x, weight, groups), experts.matmul(grad, weight.mT, groups)
        return {"forward": forward, "dgrad": dgrad, "wgrad": experts.wgrad(x, grad, groups), "main_grad": main_grad}

    with portable_only():
        exact = products(x.double(), grad.double(), weight.double(), main_grad.double())
    with poisoned_memory():
        for name, result in products(x, grad, weight, main_grad).items():
            assert_identical(f"{name} at {depth} x {width}", result + 0, exact[name].to(result.dtype) + 0)


@with_compiled_matmul
@pytest.mark.parametrize("counts", [(1,), (0, 2, 0), (*range(15), 31, 32, 33)], ids=len)
def test_matmuls_on_both_sides_of_every_tile(counts):
    for depth, width in product((1, 2, 15, 17, 31, 32, 33, 63, 64, 65, 71, 72), (1, 16, 33, 63, 64, 65, 129)):
        assert_matmuls_are_exact(counts, depth, width)


@with_compiled_matmul
@pytest.mark.parametrize(
    ("counts", "depth", "width"),
    [
        pytest.param((2047, 2048, 0, 2049, 4097), 3, 5, id="runs that the library takes"),
        pytest.param((1, 20, 0, 70), 515, 323, id="several blocks of weights"),
        pytest.param((3, 601), 70, 323, id="several blocks of gradients"),
        pytest.param((2, 7), 2115, 65, id="a panel larger than a block"),
    ],
)
def test_matmuls_across_blocks(counts, depth, width):
    assert_matmuls_are_exact(counts, depth, width)


@pytest.mark.parametrize("counts", [(4, 4, 4), (3, 0, 5, 2, 4, 3, 1, 900), (0, 7)], ids=str)
def test_the_matmuls_of_other_cpus(monkeypatch, counts):
    monkeypatch.setattr(grouped, "takes", lambda dtype: False)
    assert_matmuls_are_exact(counts, 33, 65)


@with_compiled_matmul
@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize(
    ("change", "backend"),
    [(torch.clone, "cpu"), (torch.Tensor.bfloat16, "portable"), (lambda total: total.T.contiguous().T, "portable")],
    ids=["fp32", "bf16", "strided"],
)
def test_dense_accumulation(rows, change, backend):
    x, grad, main_grad = integers(5, 6)[:rows, ::2], integers(5, 7)[:rows], change(integers(7, 3, dtype=torch.float32))
    expected, before = (main_grad + grad.float().T @ x.float()).to(main_grad.dtype), kernel_usage()
    linear.accumulate_wgrad(x, grad, main_grad)
    assert [use.backend for use in kernel_usage() - before] == [backend]
    assert_identical("main_grad", main_grad + 0, expected + 0)


@with_compiled_matmul
def test_autograd_sees_an_accumulation():
    main_grad = torch.zeros(7, 3)
    loss = (torch.ones(1, requires_grad=True) * main_grad).sum()
    linear.accumulate_wgrad(integers(5, 3), integers(5, 7), main_grad)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@with_compiled_matmul
@pytest.mark.parametrize(
    ("kernel", "name", "change"),
    [
        ("matmul", "weight", lambda good: good[1:]),
        ("matmul", "weight", lambda good: good[:, 1:]),
        ("matmul", "weight", torch.Tensor.half),
        ("matmul", "tokens_per_expert", lambda good: good + 1),
        ("wgrad", "tokens_per_expert", lambda good: torch.tensor([6, -1])),
        ("wgrad", "grad", lambda good: good[1:]),
        ("accumulate_wgrad", "grad", lambda good: good[1:]),
        ("accumulate_wgrad", "main_grad", lambda good: good.view(2, 7, 3)),
        ("accumulate_wgrad", "main_grad", lambda good: good.to("meta")),
    ],
)
def test_operands_that_do_not_fit_are_refused(kernel, name, change):
    given = {"weight": integers(2, 3, 7), "grad": integers(5, 7), "main_grad": torch.zeros(2, 3, 7)}
    given["tokens_per_expert"] = torch.tensor([2, 3])
    given[name] = change(given[name])
    second, groups = given["weight" if kernel == "matmul" else "grad"], experts.Groups(given["tokens_per_expert"])
    rest = [given["main_grad"]] if kernel == "accumulate_wgrad" else []
    with pytest.raises(ValueError, match=f"^{name} must"):
        getattr(experts, kernel)(integers(5, 3), second, groups, *rest)


def test_operands_of_two_dtypes_are_accumulated():
    x, grad, main_grad = integers(5, 3), integers(5, 7, dtype=torch.float16), torch.zeros(7, 3)
    linear.accumulate_wgrad(x, grad, main_grad)
    assert_identical("main_grad", main_grad + 0, grad.float().T @ x.float() + 0)


@pytest.mark.parametrize("count", [1, 15, 16, 17, 31, 32, 33, 47, 48, 49])
def test_masters_on_both_sides_of_a_vector(count):
    def updated():
        master, grad = (fenced(Fill(seed).make([count], torch.float32)) for seed in range(2))
        low, carries = (integers(n).view(torch.int16) for n in (count, -(-count // masters.CARRIES_PER_WORD)))
        parts, moments = (integers(count), low, carries), (fenced(torch.zeros(count)), fenced(torch.zeros(count)))
        masters.split(master, *parts)
        # Every step of this update is exact but the last, which subtracts 1/4 with the gradient's sign.
        masters.adamw(*parts, fenced(grad.sign()), *moments, masters.AdamWStep(1, 0.25, 0.5, 0.75, 0.0, 0.0))
        masters.merge(*parts, master)
        return master, *parts, *moments

    with portable_only():
        expected = updated()
    for index, result in enumerate(updated()):
        assert_identical(f"result {index}", result, expected[index])


@pytest.mark.parametrize("width", [1, 15, 16, 17])
def test_rows_are_read_no_further_than_their_end(width):
    def results(place):
        rows, hidden, gain = (place(integers(*shape)) for shape in ((3, width), (3, 2 * width), (width,)))
        normed, mean, rstd = norm.forward(rows, gain, gain, True, 1e-5, False)
        yield from (normed, *norm.backward(rows, rows, gain, place(mean), place(rstd), True, False))
        for name in experts.GATED:
            yield experts.activate(hidden, None, name)
            yield from experts.activate_backward(rows, hidden, place(torch.ones(3)), name)

    def followed_by_nan(tensor):
        return torch.cat([tensor, torch.full_like(tensor, torch.nan)])[: len(tensor)]

    for index, pair in enumerate(zip(results(fenced), results(followed_by_nan), strict=True)):
        assert_identical(f"result {index}", *pair)
