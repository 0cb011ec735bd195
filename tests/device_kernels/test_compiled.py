"""Every kernel compiles for Ascend and for CUDA, each with the Triton that is built for it."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import mindspeed_npu
from tests.device_kernels.cases import Launch, all_cases, launches_of, meta
from tests.device_kernels.offline import CompileError, for_ascend, for_sm90, resources, rough_arithmetic, scalar_loops

CASES = all_cases()
TARGETS = {"a2": "Ascend910B1", "a3": "Ascend910_9391", "950": "Ascend910_9589"}
SM90_SHARED_BYTES = 227 * 1024

ascend = pytest.mark.skipif("ascend" not in triton.backends.backends, reason="needs triton-ascend")
cuda = pytest.mark.skipif("nvidia" not in triton.backends.backends, reason="needs the Triton for CUDA")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


@ascend
@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize("case", [name for name, case in CASES.items() if not case.cuda_only])
def test_it_fits_the_on_chip_buffer_and_keeps_off_the_scalar_cores_of_a2_and_a3(case, chip, tmp_path):
    launches = launches_of(CASES[case], "npu")
    assert launches
    for number, launch in enumerate(launches):
        hivm = for_ascend(launch, TARGETS[chip], tmp_path / str(number))
        assert launch.kernel.__name__ in hivm
        assert chip == "950" or not scalar_loops(hivm), launch.kernel


@cuda
@pytest.mark.parametrize("case", CASES)
def test_it_reaches_sm90_machine_code_with_ieee_arithmetic_and_no_spill(case, tmp_path):
    launches = launches_of(CASES[case], "cuda")
    assert launches
    for launch in launches:
        compiled = for_sm90(launch)
        assert ".target sm_90" in compiled.asm["ptx"]
        assert rough_arithmetic(compiled.asm["ptx"]) <= set(CASES[case].rough), launch.kernel
        assert compiled.metadata.shared <= SM90_SHARED_BYTES, launch.kernel
        assert resources(compiled, tmp_path)["STACK"] == 0, launch.kernel


def jitted_in_the_library():
    root = Path(mindspeed_npu.__file__).parent
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(source)) if "triton" in (source := path.read_text()) else ():
            if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(d) for d in node.decorator_list):
                yield module, node.name


def reached_from(kernel):
    """The kernel, and the jitted functions that it names, directly or in a module."""
    yield kernel.fn.__module__, kernel.__name__
    names, scope = kernel.fn.__code__.co_names, kernel.fn.__globals__
    named = [scope[name] for name in names if name in scope]
    named += [getattr(module, name, None) for module in named if isinstance(module, type(ast)) for name in names]
    for function in named:
        if isinstance(function, triton.JITFunction) and function.fn.__module__.startswith("mindspeed_npu"):
            yield from reached_from(function)


@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_no_kernel_escapes_the_cases(kind):
    kernels = {launch.kernel for case in CASES.values() for launch in launches_of(case, kind)}
    assert {name for kernel in kernels for name in reached_from(kernel)} == set(jitted_in_the_library())


# Each check above fails for one of these.


@triton.jit
def shifts_by_a_vector(values, TILE: tl.constexpr):
    for start in range(0, tl.load(values), 2 * TILE):
        places = values + start + tl.arange(0, TILE)
        tl.store(places, tl.load(places) >> tl.load(places + TILE))


@triton.jit
def divides_roughly(values, TILE: tl.constexpr):
    places = values + tl.arange(0, TILE)
    held = tl.load(places)
    tl.store(places, held / tl.sqrt(tl.sum(held, 0)))


ROUGH = Launch(divides_roughly, (meta(1),), {"TILE": 2048})


@ascend
@pytest.mark.parametrize("chip", TARGETS)
def test_a_tile_beyond_the_on_chip_buffer_is_refused(chip, tmp_path):
    with pytest.raises(CompileError, match="ub overflow"):
        for_ascend(replace(ROUGH, constants={"TILE": 2**17}), TARGETS[chip], tmp_path)


@ascend
def test_a_scalar_loop_is_noticed(tmp_path):
    launch = Launch(shifts_by_a_vector, (meta(1, dtype=torch.int32),), {"TILE": 2048})
    assert scalar_loops(for_ascend(launch, TARGETS["a2"], tmp_path))


@cuda
def test_a_tile_that_is_no_power_of_two_is_refused():
    with pytest.raises(CompileError, match="power of 2"):
        for_sm90(replace(ROUGH, constants={"TILE": 3000}))


@cuda
def test_rough_arithmetic_and_a_spill_are_noticed(tmp_path):
    compiled = for_sm90(replace(ROUGH, constants={"TILE": 2**16, "num_warps": 32}))
    assert rough_arithmetic(compiled.asm["ptx"]) == {"div", "sqrt"}
    assert resources(compiled, tmp_path)["STACK"] > 0
