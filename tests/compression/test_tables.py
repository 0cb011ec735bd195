"""Symbol tables: how they are fitted, reused and outgrown."""

from unittest import mock

import pytest
import torch

from conformance import tolerances
from conformance.compare import assert_identical
from conformance.contracts.compression.samples import KINDS, Sample
from mindspeed_npu.backends.codec import cpu, portable, tables
from mindspeed_npu.compression import Compressed, SymbolTable, compress, compress_with, decompress, decompress_into


@pytest.mark.parametrize("backend", [cpu, portable], ids=["cpu", "portable"])
@pytest.mark.parametrize("fitted_on", KINDS)
def test_any_table_codes_any_tensor_within_its_size(backend, fitted_on):
    table = SymbolTable()
    backend.encode(Sample((5000,), torch.float32, fitted_on).make(), table)
    for kind in KINDS:
        tensor = Sample((2500,), torch.float32, kind, seed=7).make()
        segments = backend.encode(tensor, table)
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


def test_decompress_into_writes_nothing_else():
    tensor, room = Sample((2, 333), torch.float32).make(), torch.zeros(668)
    decompress_into(compress(tensor), room[1:-1])
    assert_identical("the room", room, torch.nn.functional.pad(tensor.ravel(), (1, 1)))
