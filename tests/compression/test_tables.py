"""Symbol tables: how they are fitted, reused and outgrown."""

import math
from unittest import mock

import pytest
import torch

from conformance import tolerances
from conformance.compare import assert_identical
from conformance.contracts.compression.samples import KINDS, Sample
from mindspeed_npu.backends.codec import cpu, tables
from mindspeed_npu.compression import Compressed, SymbolTable, compress, compress_with, decompress, decompress_into


@pytest.mark.parametrize("fitted_on", KINDS)
def test_any_table_codes_any_tensor_within_its_size(fitted_on):
    table = SymbolTable()
    cpu.encode(Sample((5000,), torch.float32, fitted_on).make(), table)
    for kind in KINDS:
        tensor = Sample((2500,), torch.float32, kind, seed=7).make()
        segments = cpu.encode(tensor, table)
        assert segments.data.nbytes <= tensor.nbytes
        assert_identical(kind, decompress(Compressed(tensor.shape, tensor.dtype, tensor.device, segments)), tensor)


def test_a_table_is_fitted_again_when_refreshed_or_outgrown():
    table = SymbolTable()
    first, similar = (Sample((50_000,), seed=seed).make() for seed in (0, 1))
    with mock.patch.object(cpu, "fit_levels", wraps=cpu.fit_levels) as fit:
        compress_with(first, table)
        compress_with(similar, table)
        assert fit.call_count == 1
        table.refresh()
        compress_with(similar, table)
        assert fit.call_count == 2
        # Further off, each block would notice by itself.
        shifted = compress_with(similar * 2, table)
        assert fit.call_count == 3
    assert shifted.nbytes <= tolerances.CODEC_NORMAL_SHARE[torch.bfloat16] * similar.nbytes


def entropy_share(tensor):
    """Of a bf16 tensor whose exponents took their entropy."""
    shares = torch.bincount(tensor.view(torch.int16).int() >> 7 & 0xFF) / len(tensor)
    return (8 + torch.special.entr(shares).sum().item() / math.log(2)) / 16


@pytest.mark.parametrize("count", [50_000, 4_200_000])
def test_a_long_tail_of_rare_symbols_does_not_spoil_the_first_levels(count):
    """The rare ones alone would take more levels than a segment may have."""
    for seed in range(1 + 400_000 // count):
        tensor = Sample((count,), seed=seed).make()
        assert cpu.encode(tensor, SymbolTable()).data.nbytes / tensor.nbytes < entropy_share(tensor) + 0.01


@pytest.mark.parametrize("width", range(1, 8))
def test_equally_likely_symbols_get_one_level_of_their_width(width):
    generator = torch.Generator().manual_seed(width)
    alphabet = torch.randperm(256, generator=generator)[: 2**width - 1]
    exponents = alphabet[torch.randint(len(alphabet), [65536 + 65], generator=generator)]
    exponents[1] = torch.arange(256)[~torch.isin(torch.arange(256), alphabet)][0]
    tensor = (exponents << 7).short().view(torch.bfloat16)
    table = SymbolTable()
    # So that the sample is large enough to tell 127 symbols from 256.
    compress_with(tensor.repeat(64), table)
    compressed = compress_with(tensor, table)
    assert compressed._payload.data[0] == width
    assert_identical("the restored tensor", decompress(compressed), tensor)


@pytest.mark.parametrize("columns", [64, 256, 576, 4096])
def test_the_compiled_sample_favours_no_column(columns):
    tensor = Sample((256, columns)).make()
    tensor[:, :16] *= 2.0**30
    assert compress(tensor).nbytes / tensor.nbytes < entropy_share(tensor.ravel()) + 0.02


def test_a_sample_sees_every_column():
    columns = torch.arange(64.0).repeat(4096)
    assert len(tables.spread_sample(columns, 4096).unique()) == 64


def test_a_block_gets_its_own_level_where_the_tensors_would_not_do():
    blocks = [Sample((65536,), seed=1).make().abs().clamp(1, 1.01) * 2.0**power for power in range(-60, 60, 3)]
    # Each block has one exponent but for a single value, while the tensor has forty.
    for block in blocks:
        block[1] = 0
    tensor = torch.cat(blocks)
    compressed = compress(tensor)
    assert compressed.nbytes < tensor.nbytes / 4
    assert_identical("the restored tensor", decompress(compressed), tensor)


@pytest.mark.parametrize("out", [torch.empty(5), torch.empty(6).half(), torch.empty(12)[::2]])
def test_decompress_into_refuses_what_it_cannot_fill(out):
    with pytest.raises(ValueError, match="out must be"):
        decompress_into(compress(torch.ones(6)), out)


@pytest.mark.parametrize("use", [compress, lambda out: decompress_into(compress(torch.ones(100)), out)])
def test_a_storage_that_has_shrunk_is_not_overrun(use):
    tensor = torch.ones(101)[1:]
    tensor.untyped_storage().resize_(400)
    with pytest.raises(RuntimeError, match="out of bounds"):
        use(tensor)


class Wrapper(torch.Tensor):
    """Has a shape and no memory, as DTensor."""

    def __new__(cls, offset):
        return cls._make_wrapper_subclass(cls, [100], strides=[1], storage_offset=offset)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return args[0]


@pytest.mark.parametrize("make", [lambda: Wrapper(0), lambda: Wrapper(3), lambda: torch._efficientzerotensor(100)])
def test_a_tensor_without_memory_is_refused(make):
    with pytest.raises(ValueError, match="tensor must hold its own data"):
        compress(make())


def test_decompress_into_writes_nothing_else():
    tensor, room = Sample((2, 333), torch.float32).make(), torch.zeros(668)
    decompress_into(compress(tensor), room[1:-1])
    assert_identical("the room", room, torch.nn.functional.pad(tensor.ravel(), (1, 1)))
