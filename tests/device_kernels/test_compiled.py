"""The kernels compile for Ascend and for CUDA, each with the Triton that is built for it."""

import os
import re

import pytest

if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("an interpreted kernel cannot be compiled", allow_module_level=True)

import triton
import triton.language as tl

from mindspeed_npu.backends.masters.triton import TILE
from tests.device_kernels.offline import KERNELS, CompileError, Launch, for_ascend, for_sm90, launch_of

TARGETS = {"a2": "Ascend910B1", "a3": "Ascend910_9391", "950": "Ascend910_9589"}
# Triton compiles each of these apart: a constant, 32 bits and 64 bits.
COUNTS = (1, 5000, 2**33)

ascend = pytest.mark.skipif("ascend" not in triton.backends.backends, reason="needs triton-ascend")
cuda = pytest.mark.skipif("nvidia" not in triton.backends.backends, reason="needs the Triton for CUDA")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


@triton.jit
def shifts_by_a_vector(values, TILE: tl.constexpr):
    places = values + tl.arange(0, TILE)
    tl.store(places, tl.load(places) >> tl.load(places + TILE))


@triton.jit
def divides_roughly(values, TILE: tl.constexpr):
    places = values + tl.arange(0, TILE)
    tl.store(places, 3 / tl.sqrt(tl.load(places)))


def scalar_accesses(hivm):
    return re.findall(r"memref\.(?:load|store)", hivm)


def rough_arithmetic(ptx):
    return re.findall(r"\S+\.(?:approx|full|ftz)\.\S+", ptx)


@ascend
@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_it_reaches_hivm_and_keeps_off_the_scalar_cores_of_a2_and_a3(kernel, chip, count, tmp_path):
    hivm = for_ascend(launch_of(kernel, count), TARGETS[chip], tmp_path)
    assert "store_ubuf_to_gm" in hivm
    assert chip == "950" or count == 1 or not scalar_accesses(hivm)


@ascend
@pytest.mark.parametrize(("chip", "tile"), [("a2", 2 * TILE), ("a3", 2 * TILE), ("950", 16 * TILE)])
def test_a_tile_beyond_the_on_chip_buffer_is_refused(chip, tile, tmp_path):
    with pytest.raises(CompileError, match="ub overflow"):
        for_ascend(launch_of("adamw, fp32 gradient", tile=tile), TARGETS[chip], tmp_path)


@ascend
def test_a_scalar_loop_is_noticed(tmp_path):
    launch = Launch(shifts_by_a_vector, {"values": "*i32"}, {"TILE": TILE})
    assert scalar_accesses(for_ascend(launch, TARGETS["a2"], tmp_path))


@cuda
@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_it_reaches_sm90_machine_code_with_ieee_arithmetic(kernel, count):
    code = for_sm90(launch_of(kernel, count))
    assert code["cubin"].startswith(b"\x7fELF")
    assert ".target sm_90" in code["ptx"]
    assert not rough_arithmetic(code["ptx"])


@cuda
def test_a_tile_that_is_no_power_of_two_is_refused():
    with pytest.raises(CompileError, match="power of 2"):
        for_sm90(launch_of("split", tile=3 * TILE))


@cuda
def test_rough_arithmetic_is_noticed():
    assert rough_arithmetic(for_sm90(Launch(divides_roughly, {"values": "*fp32"}, {"TILE": TILE}))["ptx"])
