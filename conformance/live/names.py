"""Finds the name that a module or a parameter has in its model, though the script never showed us the model.

The search walks every object of the process, so it runs only for a case that is logged or saved.
"""

import gc
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from torch import Tensor
from torch.nn import Module

T = TypeVar("T")
Name = Callable[[], str]
NOWHERE = "no module"


def instances(kind: type[T]) -> list[T]:
    # By type, since isinstance wakes lazy proxies.
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def of_running_module() -> Name:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Module._call_impl.__code__:
        frame = frame.f_back
    if frame is None:
        return lambda: NOWHERE
    module, kind = weakref.ref(frame.f_locals["self"]), type(frame.f_locals["self"]).__name__
    return lambda: _paths().get(id(module()), (kind,))[0]


def of_memory(weight: Tensor, master: Tensor | None = None) -> str:
    """The parameters that `weight` overlaps; for scratch memory, those in the buffer that `master` lies in."""
    params = {
        id(param): (f"{path}.{name}", param)
        for path, module in sorted(_paths().values(), key=lambda entry: entry[0])
        for name, param in module.named_parameters(recurse=False)
        if param.device == weight.device and type(param.data) is Tensor and not param.is_sparse
    }.values()
    start, stop = weight.data_ptr(), weight.data_ptr() + weight.nbytes
    names = [name for name, param in params if param.data_ptr() < stop and start < param.data_ptr() + param.nbytes]
    if names or master is None:
        return _listed(names)
    storage = master.untyped_storage().data_ptr()
    names = [name for name, param in params if param.untyped_storage().data_ptr() == storage]
    return f"the buffer of {_listed(names)}" if len(names) > 1 else _listed(names)


def _listed(names: list[str]) -> str:
    return NOWHERE if not names else names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _paths() -> dict[int, tuple[str, Module]]:
    """By id, each module with its path from its model's class. A pipeline stage numbers its layers from 0 again."""
    modules = [module for module in instances(Module) if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    paths: dict[int, tuple[str, Module]] = {}
    for root in modules:
        if id(root) not in children:
            _visit(root, type(root).__name__, paths)
    return paths


def _visit(module: Module, path: str, paths: dict[int, tuple[str, Module]]) -> None:
    """As a closure this would be a cycle, and keep every model alive until the next collection."""
    if isinstance(number := vars(module).get("layer_number"), int) and "[layer " not in path:
        path = f"{path}[layer {number}]"
    if id(module) not in paths:
        paths[id(module)] = path, module
        for name, child in module.named_children():
            # Wrappers for data parallelism and 16 bits hold the model as `module`.
            _visit(child, type(child).__name__ if name == "module" and "." not in path else f"{path}.{name}", paths)
