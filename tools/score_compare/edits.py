"""Ways to change one module from within: hooks around it see the change as the module's own doing."""

import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from tools.score_compare.training import Edit, Run

Change = Callable[[Tensor], Tensor]
# Query, key, value and mask, as transformers hands them to an attention kernel.
Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]


def each(pattern: str, change: Callable[[Any], object]) -> Edit:
    """Changes the modules whose names match."""

    def edit(run: Run) -> None:
        modules = [module for name, module in run.model.named_modules() if fnmatchcase(name, pattern)]
        if not modules:
            raise LookupError(f"{run.recipe.architecture} has no module {pattern!r}")
        for module in modules:
            change(module)

    return edit


def together(*edits: Edit) -> Edit:
    return lambda run: [edit(run) for edit in edits]


def setting(pattern: str, name: str, value: object) -> Edit:
    def change(module: nn.Module) -> None:
        getattr(module, name)  # A name that transformers has dropped would plant nothing.
        setattr(module, name, value)

    return each(pattern, change)


def forward(pattern: str, function: Callable[..., object]) -> Edit:
    """`function(module, *arguments)` takes the place of the module's forward."""
    return each(pattern, lambda module: setattr(module, "forward", partial(function, module)))


def around(pattern: str, function: Callable[..., object]) -> Edit:
    """`function(module, its forward, *arguments)` takes the place of the module's forward."""
    return each(pattern, lambda module: setattr(module, "forward", partial(function, module, module.forward)))


def output(pattern: str, change: Change) -> Edit:
    """Changes the value alone: gradients pass as if it had not been changed."""

    def call(_module: nn.Module, inner: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        result = inner(*arguments)
        result.data = change(result.detach())
        return result

    return around(pattern, call)


def backward(tensor: Tensor, change: Change) -> Tensor:
    """The same value, whose gradient is changed on its way back."""
    alias = tensor.clone()
    alias.register_hook(change)
    # Whoever hooks the result sees the gradient before the change.
    return alias.clone()


def input_gradient(pattern: str, change: Change) -> Edit:
    return around(pattern, lambda _, inner, x, *rest: inner(backward(x, change), *rest))


def weight_gradient(pattern: str, name: str, change: Change) -> Edit:
    return each(pattern, lambda module: getattr(module, name).register_hook(change))


def helper(pattern: str, name: str, replace: Callable[[Any], object]) -> Edit:
    """While the module runs, a global of its source file is `replace(that global)`."""

    def call(module: nn.Module, inner: Callable[..., object], *arguments: object, **keywords: object) -> object:
        source = sys.modules[type(module).__module__]
        with mock.patch.object(source, name, replace(getattr(source, name))):
            return inner(*arguments, **keywords)

    return around(pattern, call)


def kernel(pattern: str, change: Callable[[Tensor, Tensor, Tensor, Tensor | None], Operands]) -> Edit:
    """Changes what an attention module's kernel computes on."""

    def call(inner: Callable[..., object], module: nn.Module, *operands: Tensor, **keywords: object) -> object:
        return inner(module, *change(*operands), **keywords)

    def replace(registry: Any) -> object:
        return SimpleNamespace(get_interface=lambda *which: partial(call, registry.get_interface(*which)))

    return helper(pattern, "ALL_ATTENTION_FUNCTIONS", replace)


def recompute(**options: object) -> Edit:
    return each("", lambda model: model.activation_checkpointing_enable({"use_reentrant": False, **options}))


def scaled(error: float) -> Change:
    return lambda tensor: (tensor.float() * (1 + error)).to(tensor.dtype)


def noisy(error: float) -> Change:
    """Each element is off by a random share of itself, whose RMS is `error`."""

    def change(tensor: Tensor) -> Tensor:
        # Its own generator leaves dropout alone, and the seed keeps a case independent of those before it.
        generator = torch.Generator().manual_seed(int(tensor.signbit().sum()))
        return (tensor * (1 + error * torch.randn(tensor.shape, generator=generator))).to(tensor.dtype)

    return change
