"""Decides which devices take the Triton kernels, without importing Triton."""

import os
from importlib.util import find_spec
from pathlib import Path

VARIABLE = "MINDSPEED_TRITON"
# Both distributions install as `triton`, and differ in the compilers that they hold.
_COMPILER_AND_EXTRA = {"npu": ("ascend", "triton-ascend"), "cuda": ("nvidia", "triton")}


def uses_triton(device_type: str) -> bool:
    """Unset, a card takes them if its Triton is installed. "1" insists, "0" declines, and "interpret" gives the CPU."""
    setting = os.environ.get(VARIABLE, "")
    if setting not in ("", "0", "1", "interpret"):
        raise ValueError(f"{VARIABLE} must be 0, 1, interpret or unset, not {setting!r}")
    if setting == "interpret":
        if os.environ.get("TRITON_INTERPRET") != "1" or not any(_has(c) for c, _ in _COMPILER_AND_EXTRA.values()):
            raise RuntimeError(f"{VARIABLE}=interpret needs Triton to be installed, and TRITON_INTERPRET=1")
        return device_type == "cpu"
    if setting == "0" or device_type not in _COMPILER_AND_EXTRA:
        return False
    compiler, extra = _COMPILER_AND_EXTRA[device_type]
    if setting == "1" and not _has(compiler):
        raise RuntimeError(f"{VARIABLE}=1, but no Triton for {device_type} is installed: install {extra}")
    return _has(compiler)


def _has(compiler: str) -> bool:
    spec = find_spec("triton")
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "backends", compiler).is_dir() for folder in folders or ())
