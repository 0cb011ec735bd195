"""`compress` and `decompress` keep every bit, and make what can be made smaller smaller."""

import pytest
import torch

from conformance import tolerances
from conformance.compare import assert_identical, assert_same_error, assert_saving
from conformance.contract import contract
from conformance.contracts.compression.samples import AWKWARD, EDGES, Sample, samples
from conformance.differentiate import poisoned_memory, unchanged
from conformance.meters import NewStorages
from conformance.strategies import FLOAT_DTYPES

CODEC = ("compression", "compress", "decompress")


@contract(*CODEC, portable=True, cases=samples(70_000), always=[*AWKWARD, *EDGES], examples=90)
def test_every_bit_returns(subject, case):
    tensor = case.make()
    placed = subject.place(tensor)
    with unchanged({"tensor": placed}), poisoned_memory():
        restored = subject.impl.decompress(subject.impl.compress(placed))
    assert restored.device == placed.device
    assert_identical("the restored tensor", restored, tensor)


@contract(*CODEC, portable=True)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_16_bit_pattern_returns(subject, dtype):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if dtype == torch.float32:
        patterns = torch.stack([patterns.flip(0), patterns], dim=1).ravel()
    # Alone they are stored raw. Among ordinary values they are rare symbols of a coded block.
    ordinary = Sample((65536, 3), dtype).make().view(torch.int16)
    mixed = torch.cat([patterns.view(65536, -1), ordinary], dim=1)
    for tensor in (patterns.view(dtype), mixed.view(dtype)):
        restored = subject.impl.decompress(subject.impl.compress(subject.place(tensor)))
        assert_identical("the restored patterns", restored, tensor)


@contract(*CODEC, portable=True, depth="default", devices=["cpu", "cuda"])
def test_a_long_tensor_returns(subject):
    tensor = Sample((2**21 + 3,), kind="drifting").make()
    assert_identical(
        "the restored tensor", subject.impl.decompress(subject.impl.compress(subject.place(tensor))), tensor
    )


@contract(*CODEC)
def test_a_tensor_in_a_graph_is_taken_as_data(subject):
    tensor = subject.place(Sample((40, 50)).make()).requires_grad_()
    negated = [tensor._neg_view()] if subject.is_ours else []
    for each in (tensor, tensor * 2, torch.nn.Parameter(tensor.detach()), *negated):
        restored = subject.impl.decompress(subject.impl.compress(each))
        assert not restored.requires_grad
        assert_identical("the restored tensor", restored, each.resolve_neg())
    if subject.is_ours:
        assert tensor.untyped_storage().resizable(), "recompute can no longer free a tensor that was compressed"


@contract(*CODEC, portable=True)
@pytest.mark.parametrize(
    ("sample", "share"),
    [
        *((Sample((512, 256), dtype), share) for dtype, share in tolerances.CODEC_NORMAL_SHARE.items()),
        (Sample((512, 256), torch.float32, "widened"), tolerances.CODEC_NORMAL_SHARE[torch.bfloat16] / 2),
    ],
    ids=["bf16", "fp16", "fp32", "widened"],
)
def test_normal_values_shrink(subject, sample, share):
    tensor = sample.make()
    compressed = subject.impl.compress(subject.place(tensor))
    assert compressed.nbytes == compressed.device_nbytes + compressed.host_nbytes
    what = f"normal {str(sample.dtype).removeprefix('torch.')} values"
    assert_saving(
        subject, "compression", what, baseline=tensor.nbytes, measured=compressed.device_nbytes, at_most=share
    )


@contract(*CODEC, "Compressed", portable=True, ours=True)
def test_zeros_all_but_vanish(subject):
    tensor = torch.zeros(100_001)
    written = subject.impl.compress(subject.place(tensor)).to_bytes()
    assert len(written) <= tolerances.CODEC_CONSTANT_SHARE * tensor.nbytes


@contract(*CODEC, portable=True, devices=["cpu"])
@pytest.mark.parametrize("kind", ["normal", "noise", "outlier"])
def test_nbytes_counts_all_that_is_held(subject, kind):
    tensor = Sample((100_001,), kind=kind).make()
    subject.impl.compress(tensor)  # The first use makes tables that all tensors share.
    with NewStorages() as made:
        compressed = subject.impl.compress(tensor)
    assert made.live_bytes() <= compressed.nbytes == compressed.device_nbytes + compressed.host_nbytes
    assert compressed.nbytes <= tolerances.CODEC_WORST_GROWTH * tensor.nbytes + tolerances.CODEC_HEADER_BYTES


def emptied():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_TENSORS = {
    "list": lambda: [1.0],
    "fp64": lambda: torch.ones(3, dtype=torch.float64),
    "int16": lambda: torch.ones(3, dtype=torch.int16),
    "sparse": lambda: torch.ones(3).to_sparse(),
    "meta": lambda: torch.ones(3, device="meta"),
}


@contract(*CODEC)
@pytest.mark.parametrize("bad", BAD_TENSORS)
def test_a_bad_tensor_is_refused(subject, bad):
    assert_same_error(subject, "tensor", lambda package: package.compress(BAD_TENSORS[bad]()))


@contract(*CODEC, ours=True)
def test_an_emptied_tensor_is_refused(subject):
    assert_same_error(subject, "tensor", lambda package: package.compress(emptied()))


@contract(*CODEC)
def test_only_a_compressed_tensor_decompresses(subject):
    assert_same_error(subject, "compressed", lambda package: package.decompress(b"MSLC"))
