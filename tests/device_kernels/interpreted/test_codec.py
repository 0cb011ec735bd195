"""What the ordinary contracts cannot see of the codec's kernels in the interpreter."""

import pytest
import torch

from conformance.compare import assert_identical
from mindspeed_npu import compress, decompress
from mindspeed_npu.backends import kernel_usage
from mindspeed_npu.backends.codec import portable
from mindspeed_npu.backends.codec import triton as backend
from mindspeed_npu.backends.codec.tiles import TILE
from mindspeed_npu.backends.codec.trial import awkward_values, first_disagreement

CPU = torch.device("cpu")


@pytest.fixture(params=[False, True], ids=["cuda", "ascend"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(backend, "on_chip", lambda _: request.param)


def test_the_public_names_reach_the_triton_kernels():
    before = kernel_usage()
    compress(torch.ones(5))
    assert {use.kernel: use.backend for use in kernel_usage() - before} == {"codec.encode": "triton"}


@pytest.mark.usefixtures("_either_way")
def test_they_and_the_portable_kernels_read_each_others_tiles():
    assert first_disagreement(backend.pack, backend.unpack, CPU) is None


@pytest.mark.usefixtures("_either_way")
def test_full_pools_survive_and_nothing_beyond_the_tensor_is_written():
    """Every exponent is far from its tile's mean, and the last tile has one value."""
    values = torch.tensor([2.0**-100, -(2.0**100)]).bfloat16().repeat(TILE + 1)[1:]
    draft, room = backend.pack(values), torch.full((4 * TILE,), 7.0).bfloat16()
    assert draft.figures[1] >= 2 * TILE
    backend.unpack(draft.tiles, room[1 : 1 + len(values)])
    assert_identical("the room", room, torch.nn.functional.pad(values, (1, 2 * TILE - 2), value=7))


def test_the_fixed_planes_are_the_portable_kernels():
    values = awkward_values(torch.float32)
    ours, theirs = backend.pack(values).tiles, portable.pack(values).tiles
    for name in ("raw", "extra", "codes", "anchors"):
        assert_identical(name, getattr(ours, name), getattr(theirs, name))


@pytest.mark.parametrize("module", [backend, portable], ids=["triton", "portable"])
def test_a_long_tensor_is_coded_in_parts(module, monkeypatch):
    monkeypatch.setattr(module, "PART", 2 * TILE)
    values = awkward_values(torch.bfloat16)
    module.encode(values, None).decode(out := torch.empty_like(values))
    assert_identical("the restored values", out, values)
    assert_identical("by the public names", decompress(compress(values)), values)


@pytest.mark.parametrize("broken", ["packing", "trimming", "unpacking"])
def test_the_trial_names_what_is_wrong(broken):
    def pack(values):
        draft = portable.pack(values)
        if broken == "packing":
            draft.tiles.far.zero_()
        trim = (lambda *counts: (*draft.trim(*counts)[:2], 0 * draft.tiles.far)) if broken == "trimming" else draft.trim
        return draft._replace(trim=trim)

    assert f"the {broken} of" in first_disagreement(pack, lambda tiles, out: None, CPU)
