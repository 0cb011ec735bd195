"""`--npu-deterministic`. Unlike a feature, it holds for the whole process, and only while its option is on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Each library reads these when it starts, so they must be set before the first process group and the first matmul.
_VARIABLES = {
    "npu": {"HCCL_DETERMINISTIC": "true", "CLOSE_MATMUL_K_SHIFT": "1"},
    "cuda": {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring"},
    "cpu": {},
}
# A value that asks for as much or more is the user's to keep.
_AS_GOOD = {"HCCL_DETERMINISTIC": "strict", "CUBLAS_WORKSPACE_CONFIG": ":16:8"}


@contextmanager
def with_variables(values: dict[str, str]) -> Iterator[None]:
    """Sets environment variables, and restores them."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def deterministic(device: str) -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    wanted = _VARIABLES[device]
    with with_variables({name: wanted[name] for name in wanted if os.environ.get(name, "") != _AS_GOOD.get(name)}):
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
