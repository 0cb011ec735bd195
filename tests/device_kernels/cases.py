"""Finds what the backends really launch. A family lists its calls as `CASES`, in a file of its own under families/."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import triton

from mindspeed_npu.backends.triton_runtime import launching

# Of an H100, and the vector cores of an Atlas A2.
CORES = {"cuda": 132, "npu": 48}


@dataclass(frozen=True)
class Case:
    """`call` runs a launcher on tensors from `meta`. `rough` names the approximate PTX instructions that it may use."""

    call: Callable[[], object]
    rough: tuple[str, ...] = ()
    # Its launcher declines Ascend.
    cuda_only: bool = False


@dataclass(frozen=True)
class Launch:
    kernel: triton.JITFunction
    arguments: tuple
    constants: dict


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def all_cases():
    families = sorted(path.stem for path in Path(__file__).with_name("families").glob("*.py"))
    modules = {family: import_module(f"{__package__}.families.{family}") for family in families}
    return {f"{family}: {name}": case for family, module in modules.items() for name, case in module.CASES.items()}


def launches_of(case, kind):
    """What the case would launch on a device of this kind: "cuda" or "npu"."""
    seen = []
    with mock.patch.multiple(
        launching,
        _kind=lambda _: kind,
        _cores=lambda *_: CORES[kind],
        _start=lambda kernel, _device, _count, arguments, constants: seen.append(Launch(kernel, arguments, constants)),
    ):
        case.call()
    return seen
