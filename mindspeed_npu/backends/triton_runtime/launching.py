"""One launch for CUDA, Ascend and the interpreter.

Grids have one axis, and may have fewer programs than there are tiles. So each kernel loops:

    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Protocol, TypeVar

import torch
import triton
from torch import Tensor

T = TypeVar("T")

_MOST_CUDA_PROGRAMS = 2**31 - 1
# So few that the interpreter's programs take several tiles each, as Ascend's do.
_INTERPRETED_PROGRAMS = 3
_CUDA_OPTIONS = ("num_warps", "num_stages")


class Jitted(Protocol):
    def __getitem__(self, grid: tuple[int], /) -> Callable[..., object]: ...


def tuned(device: torch.device, *, cuda: T, ascend: T, interpreter: T | None = None) -> T:
    """The setting for this device. Unless it has its own, the interpreter takes Ascend's."""
    kind = _kind(device)
    return cuda if kind == "cuda" else ascend if kind == "npu" or interpreter is None else interpreter


def programs(device: torch.device, tiles: int, *, per_core: int | None = None, matmul: bool = False) -> int:
    """How many programs share the tiles: on CUDA one for each, or at most `per_core` on each multiprocessor."""
    kind = _kind(device)
    if kind == "cuda":
        return min(tiles, per_core * _cores(device, matmul) if per_core else _MOST_CUDA_PROGRAMS)
    # On Ascend, programs beyond the cores would run one after another, each with a start-up of its own.
    return min(tiles, _cores(device, matmul) if kind == "npu" else _INTERPRETED_PROGRAMS)


def launch(kernel: Jitted, tiles: int, *arguments: object, matmul: bool = False, **constants: object) -> None:
    """Runs on the device of the first tensor. `matmul` says that the kernel needs Ascend's cube cores."""
    device = next(argument.device for argument in arguments if isinstance(argument, Tensor))
    if _kind(device) == "npu":
        constants = {name: value for name, value in constants.items() if name not in _CUDA_OPTIONS}
    if tiles:
        _start(kernel, device, programs(device, tiles, matmul=matmul), arguments, constants)


# The offline compilation stands in for these three.


def _kind(device: torch.device) -> str:
    return device.type


@cache
def _cores(device: torch.device, matmul: bool) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).multi_processor_count)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return int(properties["num_aicore" if matmul else "num_vectorcore"])


def _start(
    kernel: Jitted, device: torch.device, count: int, arguments: tuple[object, ...], constants: dict[str, object]
) -> None:
    # Triton launches on the current device, wherever its arguments lie.
    with nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
        kernel[(count,)](*arguments, **constants)
