"""Says whose code made a tensor, and what may excuse it. This runs only for one that has proved not finite."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.jit import ScriptModule
from torch.nn import Module

from conformance.live.nonfinite.suspects import Position, When
from conformance.locate import INPUT, OUTPUT, OUTPUT_GRADIENT, Glance, Named, NamedParameter, Phase, modules

_ARITHMETIC = {f"torch.nn.modules.{name}" for name in ("linear", "conv", "normalization", "batchnorm")}
_COMPILED = "it may have begun anywhere in compiled code"


class Stamp(NamedTuple):
    """How things stood when a tensor was looked at."""

    when: When
    rank: int
    calls: int
    # Of a pipeline that is not Megatron's.
    stage: int
    collectives: int
    moment: int
    has_scaler: bool
    dtype: torch.dtype
    # Whether the module or parameter has hooks, or the like, that are not the watch's.
    is_altered: bool


class Sight(NamedTuple):
    when: When
    position: Position
    rank: int
    module: str
    tensor: str
    remark: str
    # A loss scaler may yet skip the step for an overflow here.
    may_be_skipped: bool
    # Whether its -Inf is a mask, where the kind of module tells.
    is_mask: bool | None = None


def sight(stamp: Stamp, phase: Phase, maker: Named, tensor: str) -> Sight:
    is_backward = phase in (Phase.BACKWARD, Phase.GRADIENTS)
    position = Position(
        phase, (maker.stage + stamp.stage) * (-1 if is_backward else 1), stamp.collectives, stamp.moment
    )
    # A scaler shows itself only after the first forward pass.
    may_be_skipped = stamp.dtype == torch.float16 if phase == Phase.FORWARD else is_backward and stamp.has_scaler
    remark = "" if maker.local.endswith(maker.name) else f"{maker.name} in the whole model"
    if Phase.WEIGHTS < phase < Phase.UPDATE and (is_compiled(maker) or not stamp.calls):
        remark = _COMPILED
    return Sight(stamp.when, position, stamp.rank, maker.local, tensor, remark, may_be_skipped)


def is_compiled(named: Named) -> bool:
    module = named.module
    return named.compiled_in is not None or module._compiled_call_impl is not None or isinstance(module, ScriptModule)


def is_altered(module: Module) -> bool:
    """Whether a hook, or a `forward` of this instance's own, can do what the module's class does not."""
    if "forward" in vars(module) or module._backward_pre_hooks:
        return True
    before, after = module._forward_pre_hooks, module._forward_hooks
    # Two are the watch's.
    return len(before) + len(after) > 2 and not all(
        getattr(hook, "only_observes", False) for hook in (*before.values(), *after.values())
    )


class Callers:
    """What is handed to a module, forward or backward, was made by the code of its caller."""

    def __init__(self, chunks: Sequence[Module]) -> None:
        self.have_run: set[int] = set()
        self._parents: dict[int, Named | None] = {}
        for chunk in chunks:
            by_name = {named.name: named for named in modules([chunk])}
            for name, named in by_name.items():
                self._parents[id(named.module)] = by_name[name.rpartition(".")[0]] if name else None

    def root(self, named: Named) -> Named:
        parent = self._parents[id(named.module)]
        return named if parent is None else self.root(parent)

    def sight(self, stamp: Stamp, tap: Glance) -> Sight:
        owner, kind, tensor = tap.owner, tap.kind, tap.kind + tap.suffix
        # A module's backward hooks come before the look, and are its own doing.
        is_handed = kind == INPUT or (kind == OUTPUT_GRADIENT and not stamp.is_altered)
        maker = self._caller(owner) if is_handed else owner
        name = tensor if maker is owner else f"{tensor} of {owner.local}"
        seen = sight(stamp, max(tap.phase, Phase.FORWARD), maker, name)
        words = f"{tensor} {owner.local} {type(owner.module).__name__}".lower()
        # Code that is there from the start may well be masking logits.
        if kind == OUTPUT and _is_arithmetic(owner.module) and not (stamp.is_altered and stamp.when.step == 1):
            seen = seen._replace(is_mask=False)
        elif "mask" in words or "softmax" in words:
            seen = seen._replace(is_mask=True)
        return seen._replace(may_be_skipped=False) if tap.evaluating else seen

    def sight_of_gradient(self, stamp: Stamp, of: NamedParameter) -> Sight:
        """A module may use a child's weights without calling it, as `MultiheadAttention` does."""
        owner, caller = of.owner, self._caller(of.owner)
        if stamp.is_altered or id(owner.module) in self.have_run or is_compiled(owner) or is_compiled(caller):
            return sight(stamp, Phase.BACKWARD, owner, f"gradient of {of.name}")
        return sight(stamp, Phase.BACKWARD, caller, f"gradient of {owner.local}.{of.name}")

    def _caller(self, named: Named) -> Named:
        """The nearest parent that has run, since nothing calls a `ModuleList`."""
        parent = self._parents[id(named.module)]
        if parent is None:
            return named
        return parent if id(parent.module) in self.have_run else self._caller(parent)


def _is_arithmetic(module: Module) -> bool:
    defining = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return defining.__module__ in _ARITHMETIC and bool(module._parameters)
