"""The CPU codec shares a tensor's blocks among torch's threads."""

from unittest import mock

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contracts.compression.samples import Sample
from mindspeed_npu import compress, decompress
from mindspeed_npu.backends.codec import cpu


@pytest.fixture(autouse=True)
def _threads_as_before():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_any_number_of_threads_gives_the_same_bytes(dtype):
    # Raw, constant and coded segments, so that no part starts where another's sizes would put it.
    kinds = ("noise", "drifting", "constant", "widened", "sparse")
    tensor = torch.cat([Sample((550_001,), dtype, kind).make() for kind in kinds])
    written = set()
    for threads in (1, 2, 3, 5):
        torch.set_num_threads(threads)
        with mock.patch.object(cpu, "code_blocks", wraps=cpu.code_blocks) as kernel:
            compressed = compress(tensor)
        assert kernel.call_count == threads
        written.add(compressed.to_bytes())
        assert_identical("the restored tensor", decompress(compressed), tensor)
    assert len(written) == 1


@pytest.mark.parametrize("block", [0, -1])
def test_a_corrupt_segment_is_refused_in_any_threads_part(block):
    torch.set_num_threads(2)
    compressed = compress(Sample((2**21,)).make())
    segments = compressed._payload
    segments.data[int(segments.sizes[:block].sum())] = 8
    with pytest.raises(ValueError, match="corrupt segment"):
        decompress(compressed)
