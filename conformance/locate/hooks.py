"""Ways into a module's call that change neither its copies nor its compiled code."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module


class Hook:
    """Does nothing in a copy of its module, or in compiled code."""

    # Fused kernels that would bypass it need not give way to it.
    only_observes = True

    def __init__(self, module: Module | None = None, run: Callable[..., object] | None = None) -> None:
        self._module, self._run = id(module), run

    def __call__(self, module: Module, *args: object) -> Any:
        if torch.compiler.is_compiling() or self._run is None or id(module) != self._module:
            return None
        return self._run(module, *args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


class AroundCompiled:
    """`Module.compile()` compiles the hooks too. A copy of the module drops this with its compiled code."""

    def __init__(self, module: Module, enter: Hook, leave: Hook) -> None:
        self._module, self._enter, self._leave = module, enter, leave
        self._compiled: Any = module._compiled_call_impl
        module._compiled_call_impl = self

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._enter(self._module, args, kwargs)
        result = None
        try:
            result = self._compiled(*args, **kwargs)
        finally:
            replaced = self._leave(self._module, args, result)
        return result if replaced is None else replaced

    def remove(self) -> None:
        # Another one that has wrapped this still calls it.
        self._enter = self._leave = Hook()
        if vars(self._module).get("_compiled_call_impl") is self:
            self._module._compiled_call_impl = self._compiled
