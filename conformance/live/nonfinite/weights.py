"""A model's parameters and their gradients, as far as this rank answers for them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from conformance.live.nonfinite.intercepts import Guard
from conformance.locate import Named, NamedParameter


class Part(NamedTuple):
    of: NamedParameter
    # Of the flat tensor. None is all of it.
    shard: slice | None = None

    def cut(self, tensor: Tensor) -> Tensor:
        return tensor if self.shard is None else tensor.detach().view(-1)[self.shard]


class Weights:
    """`on_gradient` gets each gradient after the parameter's own hooks, and before any rank reduces or clips it."""

    def __init__(
        self, modules: Sequence[Named], guarded: Guard, on_gradient: Callable[[NamedParameter, Tensor], None]
    ) -> None:
        self._modules, self._on_gradient = modules, on_gradient
        self._hook = guarded(self._accumulated)
        self.all: dict[int, NamedParameter] = {}
        self._hooks: dict[int, RemovableHandle] = {}
        self._seen: dict[int, tuple[int, int]] = {}

    def refresh(self) -> None:
        """Sharding replaces parameters, and scripts freeze and thaw them."""
        self.all, self._seen = {}, {}
        for owner in self._modules:
            for name, param in owner.module._parameters.items():
                if param is not None and not is_lazy(param):
                    self.all.setdefault(id(param), NamedParameter(owner, name, param))
        for key in self._hooks.keys() - self.all.keys():
            self._hooks.pop(key).remove()
        for key, each in self.all.items():
            if key not in self._hooks and each.parameter.requires_grad and each.parameter.is_leaf:
                hook = partial(self._hook, each)
                self._hooks[key] = each.parameter.register_post_accumulate_grad_hook(hook)

    def release(self) -> None:
        self._modules = ()
        self.refresh()

    def updated_by(self, optimizer: Any) -> list[Part]:
        """Beyond its own shard, Megatron's distributed optimizer may leave a parameter stale or half gathered."""
        if isinstance(optimizer, Optimizer):
            held = (self.all.get(id(param)) for group in optimizer.param_groups for param in group["params"])
            if parts := [Part(each) for each in held if each is not None and each.parameter.requires_grad]:
                return parts
        shards = {}
        for member in getattr(optimizer, "chained_optimizers", [optimizer]):
            for param in getattr(member, "model_param_gbuf_map", ()):
                own = member._get_model_param_range_map(param)["param"]
                shards[id(param)] = slice(own.start, own.end)
        trained = [(key, each) for key, each in self.all.items() if each.parameter.requires_grad]
        return [Part(each, shards.get(key)) for key, each in trained if not shards or key in shards]

    def gradients(self, parts: Sequence[Part], only_changed: bool) -> Iterator[tuple[NamedParameter, Tensor]]:
        """Last layer first. Changed are those whose version is not as backward left it."""
        for part in reversed(parts):
            param = part.of.parameter
            grad = getattr(param, "main_grad", None)
            grad = param.grad if grad is None else grad
            if grad is not None and not (only_changed and self._seen.get(id(param)) == (id(grad), grad._version)):
                yield part.of, part.cut(grad)

    def _accumulated(self, each: NamedParameter, param: Any) -> None:
        # A kernel that adds to `main_grad` itself gives autograd a gradient of uninitialized memory.
        if getattr(param, "grad_added_to_main_grad", False):
            self._on_gradient(each, param.main_grad)
        elif (grad := param.grad) is not None:
            self._seen[id(param)] = id(grad), grad._version
            self._on_gradient(each, grad)
