"""The compiled kernels check no index, so here they are compiled again with checks, and for other CPUs than this."""

import hashlib
import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding
from numba import njit

from conformance.compare import assert_identical, bits
from conformance.contracts.compression.files import File, sealed
from conformance.contracts.compression.samples import KINDS, Sample
from conformance.strategies import FLOAT_DTYPES
from mindspeed_npu import Compressed, compress, decompress
from mindspeed_npu.backends.codec.cpu import blocks
from mindspeed_npu.backends.codec.cpu.groups import load, store


def exercise():
    """Returns a digest of all that was written, read and refused."""
    digest = hashlib.sha256()
    for count in (1, 2, 3, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 65535, 65536, 65537):
        for dtype in FLOAT_DTYPES:
            for kind in KINDS:
                tensor = Sample((count,), dtype, kind, seed=count).make()
                compressed = compress(tensor)
                assert_identical(kind, decompress(compressed), tensor)
                digest.update(compressed.to_bytes())

    rng, refused = random.Random(0), 0
    for seed in range(40):
        widths = tuple(rng.choices([1, 1, 2, 2, 3, 5], k=rng.randint(1, 8)))
        sound = File(rng.choice([64, 200, 512, 513, 700]), widths=widths, filling=seed, seed=seed).make()[0][:-4]
        for _ in range(200):
            body = bytearray(sound)
            for _ in range(rng.randint(1, 3)):
                body[rng.randrange(12, len(body))] = rng.choice([0, 1, 7, 8, 255, rng.randrange(256)])
            try:
                digest.update(bits(decompress(Compressed.from_bytes(sealed(body)))).numpy())
            except ValueError as error:
                refused += "segment" in str(error)
                digest.update(str(error).encode())
    assert refused, "no damage reached the kernel"
    return digest.hexdigest()


@pytest.mark.parametrize(
    "features",
    [
        pytest.param(["ssse3", "avx2"], id="avx2", marks=pytest.mark.depth("default")),
        pytest.param(["ssse3"], id="ssse3", marks=pytest.mark.depth("deep")),
        pytest.param([], id="generic", marks=pytest.mark.depth("deep")),
    ],
)
def test_kernels_stay_within_bounds_and_give_the_same_bytes_on_other_cpus(features, tmp_path, pytestconfig):
    """Features that this CPU lacks are left out. The bounds that are checked are the same for all."""
    present = binding.get_host_cpu_features()
    environment = os.environ | {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in features if present.get(name)),
        "PYTHONPATH": str(pytestconfig.rootpath),
    }
    child = subprocess.run([sys.executable, __file__], env=environment, stdout=subprocess.PIPE, check=True, timeout=600)
    assert child.stdout.decode().strip() == exercise()


def test_the_checks_see_both_ends_of_a_group():
    move = njit(boundscheck=True)(lambda array, source, target: store(array, target, load(array, source)))
    array = np.arange(65, dtype=np.uint8)
    move(array, 1, 0)
    assert array.tolist() == [*range(1, 65), 64]
    for places in ((2, 0), (-1, 0), (0, 2), (0, -1)):
        with pytest.raises(IndexError):
            move(array, *places)


if __name__ == "__main__":
    print(exercise())
    # numba makes a float of mixed signed and unsigned integers, and CPUs differ in how they turn a large one back.
    for kernel in (blocks.code_blocks, blocks.gather_blocks, blocks.decode_blocks):
        assert not re.search(r"\bfpto[us]i\b", "".join(kernel.inspect_llvm().values())), kernel
