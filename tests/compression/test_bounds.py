"""The compiled kernels check no index, so here they are compiled again with numba's own checks."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import random
from conformance.contracts.compression.files import File, sealed
from conformance.contracts.compression.samples import KINDS, Sample
from conformance.strategies import FLOAT_DTYPES
from mindspeed_npu import Compressed, compress, decompress

for count in (1, 2, 3, 63, 64, 65, 2047, 2048, 2049, 65535, 65536, 65537):
    for dtype in FLOAT_DTYPES[::2]:
        for kind in KINDS:
            decompress(compress(Sample((count,), dtype, kind, seed=count).make()))

rng, refused = random.Random(0), 0
for seed in range(40):
    widths = tuple(rng.choices([1, 1, 2, 3, 5], k=rng.randint(1, 8)))
    sound = File(rng.choice([64, 200, 512, 513, 700]), widths=widths, filling=seed, seed=seed).make()[0][:-4]
    for _ in range(400):
        body = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            body[rng.randrange(12, len(body))] = rng.choice([0, 1, 7, 8, 255, rng.randrange(256)])
        try:
            decompress(Compressed.from_bytes(sealed(body)))
        except ValueError as error:
            refused += "segment" in str(error)
assert refused, "no damage reached the kernel"
"""


@pytest.mark.depth("default")
def test_no_input_makes_the_kernels_index_out_of_bounds(tmp_path, pytestconfig):
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, cwd=pytestconfig.rootpath, check=True, timeout=300)
