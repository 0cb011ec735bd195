"""Scripts change torch's default dtype and device, as Hugging Face's loaders do. No result may follow either."""

from contextlib import contextmanager

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.strategies import Fill

BF16 = torch.bfloat16
each_default = pytest.mark.parametrize("default", [torch.float64, BF16, "meta"], ids=str)


@contextmanager
def defaulting_to(default):
    """A tensor that lands on "meta" has no values, so its first use fails."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(before if default == "meta" else default)
    try:
        with torch.device("meta" if default == "meta" else "cpu"):
            yield
    finally:
        torch.set_default_dtype(before)


def forget_tables():
    """Our kernels' tables are made once, under whatever defaults hold at that time."""
    from mindspeed_npu.backends.experts.cpu.activation import _tables
    from mindspeed_npu.backends.fp8.tables import decoding_table, encoding_table
    from mindspeed_npu.backends.masters.portable import bit_values
    from mindspeed_npu.compression.saved import _references_of_one_holder

    for table in (_tables, encoding_table, decoding_table, bit_values, _references_of_one_holder):
        table.cache_clear()


def assert_unmoved(subject, default, compute, *shapes, dtype=BF16):
    """`compute` takes a random tensor of each shape, and yields tensors."""

    def inputs():
        return [subject.place(Fill().make(shape, dtype, salt=salt)) for salt, shape in enumerate(shapes)]

    expected, given = list(compute(*inputs())), inputs()
    forget_tables()
    try:
        with defaulting_to(default):
            results = list(compute(*given))
    finally:
        forget_tables()
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_identical(f"result {index} under the default {default}", result, wanted)


def with_gradients(operator):
    def compute(*inputs):
        output = operator(*(tensor.requires_grad_() for tensor in inputs))
        return output, *torch.autograd.grad(output, inputs, output.detach())

    return compute


@contract("compression", ours=True, portable=True)
@each_default
def test_the_codec(subject, default):
    def compute(values):
        for tensor in (values, values.float(), values[:0]):
            compressed = subject.impl.compress(tensor)
            yield subject.impl.decompress(compressed)
            yield subject.impl.decompress(subject.impl.Compressed.from_bytes(compressed.to_bytes()))

    assert_unmoved(subject, default, compute, [32768])


@contract("compression", ours=True)
@each_default
def test_saved_activations(subject, default):
    def network(x):
        with subject.impl.compress_activations() as stats:
            output = (x * 2).sin().sin()
        assert stats.stored_bytes < stats.raw_bytes
        return output

    assert_unmoved(subject, default, with_gradients(network), [32768])


@contract("master-weights", ours=True, portable=True)
@pytest.mark.parametrize("compressed", [False, True])
@each_default
def test_master_adamw(subject, default, compressed):
    def compute(param, grad):
        optimizer = subject.impl.MasterAdamW([param.requires_grad_()], compress_state=compressed)
        param.grad = grad
        for _ in range(2):
            optimizer.step()
            optimizer.load_state_dict(saved := optimizer.state_dict())
        yield from (param, *(saved["state"][0][name] for name in ("master", "exp_avg", "exp_avg_sq")))

    assert_unmoved(subject, default, compute, [100], [100])


@contract("experts", ours=True, portable=True)
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@each_default
def test_grouped_mlp(subject, default, dtype):
    counts = torch.tensor([2, 0, 3])

    def operator(tokens, w1, w2, probs):
        return subject.impl.grouped_mlp(tokens, w1, w2, counts, probs, recompute=True)

    assert_unmoved(subject, default, with_gradients(operator), [5, 4], [3, 4, 6], [3, 3, 4], [5], dtype=dtype)


@contract("norm-linear", ours=True, portable=True)
@each_default
def test_norm_linear(subject, default):
    compute = with_gradients(lambda *operands: subject.impl.norm_linear(*operands, norm="layer"))
    assert_unmoved(subject, default, compute, [3, 4], [4], [4], [5, 4], [5])


@contract(("experts", "norm-linear"), portable=True)
@pytest.mark.parametrize(("format", "recipe"), [("hybrid", "delayed"), ("hif8", "tensorwise"), ("e4m3", "mxfp8")])
@each_default
def test_8_bit_matmuls(subject, default, format, recipe):
    from mindspeed_npu.fp8 import Fp8DenseFactory, Fp8GroupedFactory, Recipe

    counts = torch.tensor([1, 2])

    def compute(x, weights):
        dense, grouped = (factory(Recipe(format, recipe)) for factory in (Fp8DenseFactory, Fp8GroupedFactory))
        for rows in (x, x[:0], x * 3):
            yield dense().forward(rows, weights[0])
            yield grouped(counts).forward(x, weights)
            yield grouped(counts).wgrad(x, x)

    assert_unmoved(subject, default, compute, [3, 4], [2, 4, 4])
