"""No compiled kernel's result depends on the number of threads, or on the CPU that it is compiled for."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from llvmlite import binding
from safetensors.torch import load_file, save_file

from conformance.compare import assert_identical
from conformance.differentiate import poisoned_memory
from conformance.strategies import SPECIALS, Fill
from mindspeed_npu.backends import experts, fp8, masters, norm, threads
from mindspeed_npu.backends.compiling import target_has
from mindspeed_npu.backends.fp8.quantized import Scheme

COUNTS = torch.tensor([3, 0, 70, 1, 17, 0])
ROWS = int(COUNTS.sum())


def random(*shape, dtype=torch.bfloat16):
    return Fill().make(shape, dtype, salt=sum(shape))


def adamw(count=2 * 512 + 37):
    master, grad = (Fill(seed, specials=SPECIALS).make([count], torch.float32) for seed in range(2))
    weight, low = torch.empty(count, dtype=torch.bfloat16), torch.empty(count, dtype=torch.int16)
    parts = weight, low, torch.empty(-(-count // masters.CARRIES_PER_WORD), dtype=torch.int16)
    moments, merged = (grad / 3, grad * grad), torch.empty(count)
    masters.split(master, *parts)
    masters.adamw(*parts, grad, *moments, masters.AdamWStep(3, 1e-2, 0.9, 0.99, 1e-8, 0.1))
    masters.merge(*parts, merged)
    return *parts, *moments, merged


def layer_norm():
    rows, weight = random(5 * 64 + 3, 37), random(37)
    normed, mean, rstd = norm.forward(rows, weight, weight, True, 1e-5, False)
    return normed, mean, rstd, *norm.backward(normed, rows, weight, mean, rstd, True, False)


def activation(name="swiglu", dtype=torch.bfloat16):
    hidden, probs = Fill(specials=SPECIALS).make([ROWS, 2 * 37], dtype), random(ROWS, dtype=torch.float32)
    inner = experts.activate(hidden, probs, name)
    return inner, *experts.activate_backward(inner, hidden, probs, name)


def matmuls():
    x, weight, groups = random(ROWS, 131), random(len(COUNTS), 131, 197), experts.Groups(COUNTS)
    out, main_grad = experts.matmul(x, weight, groups), weight.float()
    experts.accumulate_wgrad(x, out, groups, main_grad)
    return out, experts.matmul(out, weight.mT, groups), experts.wgrad(x, out, groups), main_grad


def quantizer():
    results = []
    for tile in (None, (1, 32), (8, 8)):
        quantized = fp8.quantize(random(3, 21, 70), Scheme("e4m3", tile))
        results += quantized.codes, quantized.scales, fp8.dequantize(quantized)
    return results


@pytest.mark.usefixtures("compiled_matmul")
@pytest.mark.parametrize("kernels", [adamw, layer_norm, activation, matmuls, quantizer])
def test_any_thread_count_gives_the_same_bits(monkeypatch, kernels):
    sizes, pool = [], threads._pool
    monkeypatch.setattr(threads, "_MIN_PART_BYTES", 1)
    monkeypatch.setattr(threads, "_pool", lambda size: sizes.append(size) or pool(size))
    results = {}
    for count in (1, 2, 3, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        with poisoned_memory():
            results[count] = kernels()
        for index, (result, expected) in enumerate(zip(results[count], results[1], strict=True)):
            assert_identical(f"result {index} on {count} threads", result, expected, any_nan=True)
    assert set(sizes) == {1, 2, 6}


def exact_matmuls():
    """Sums of small integers, which the library and the compiled matmul must both get right."""
    x, weight = (random(*shape).round() for shape in ((ROWS, 5), (len(COUNTS), 5, 7)))
    out = experts.matmul(x, weight, experts.Groups(COUNTS))
    return out + 0, experts.wgrad(x, x, experts.Groups(COUNTS)) + 0


def results_of_every_kernel():
    groups = adamw, layer_norm, activation, partial(activation, "geglu", torch.float16), exact_matmuls
    return {
        f"result {index} of group {number}": result.clone()
        for number, kernels in enumerate(groups)
        for index, result in enumerate(kernels())
    }


@pytest.mark.parametrize(
    "features",
    [(), pytest.param(("avx", "avx2", "fma", "f16c"), marks=pytest.mark.depth("deep"))],
    ids=["generic", "AVX2"],
)
def test_a_plainer_cpu_gives_the_same_bits(tmp_path, features):
    if not all(binding.get_host_cpu_features().get(name) for name in features):
        pytest.skip("this CPU lacks AVX2")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in features)}
    environment = {**os.environ, **target, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, tmp_path / "results"], env=environment, check=True, timeout=600)
    theirs = load_file(tmp_path / "results")
    for name, expected in results_of_every_kernel().items():
        assert_identical(name, theirs[name], expected, any_nan=True)


if __name__ == "__main__":
    assert not target_has("avx512f")
    save_file(results_of_every_kernel(), sys.argv[1])
