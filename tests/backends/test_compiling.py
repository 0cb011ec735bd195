import importlib.util
import sys

import pytest
import torch

KERNELS = """
from mindspeed_npu.backends.compiling import compiled

@compiled
def halve(x):
    return x / 2

@compiled
def quarter(x):
    return halve(halve(x))
"""


def compile_together(subject, path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    torch.distributed.barrier()
    return module.quarter(2.0), sum(module.quarter.stats.cache_misses.values())


@pytest.mark.ranks(4)
def test_ranks_that_start_together_compile_a_kernel_once(ranks, tmp_path):
    path = tmp_path / "fresh_kernels.py"
    path.write_text(KERNELS)
    assert sorted(ranks.run(compile_together, path)) == [(0.5, 0), (0.5, 0), (0.5, 0), (0.5, 1)]
