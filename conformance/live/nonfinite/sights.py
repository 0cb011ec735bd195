"""Says whose code made a tensor, and what may excuse it. This runs only for one that has proved not finite."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.jit import ScriptModule
from torch.nn import Module

from conformance.live.nonfinite.suspects import Position, When
from conformance.locate import INPUT, OUTPUT, OUTPUT_GRADIENT, Named, Phase, Tap, modules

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

    def sight(self, stamp: Stamp, tap: Tap, has_hooks: bool) -> Sight:
        """With `has_hooks`, the tensor has been through hooks of that module, which are its own doing."""
        owner, kind, tensor = tap.owner, tap.point.kind, tap.point.tensor
        maker = self._caller(owner) if kind == INPUT or (kind == OUTPUT_GRADIENT and not has_hooks) else owner
        name = tensor if maker is owner else f"{tensor} of {owner.local}"
        seen = sight(stamp, max(tap.point.phase, Phase.FORWARD), maker, name)
        words = f"{tensor} {owner.local} {type(owner.module).__name__}".lower()
        # A hook that is there from the start may well be masking logits.
        if kind == OUTPUT and _is_arithmetic(owner.module) and not (has_hooks and stamp.calls == 1):
            seen = seen._replace(is_mask=False)
        elif "mask" in words or "softmax" in words:
            seen = seen._replace(is_mask=True)
        return seen._replace(may_be_skipped=False) if tap.evaluating else seen

    def _caller(self, named: Named) -> Named:
        """The nearest parent that has run, since nothing calls a `ModuleList`."""
        parent = self._parents[id(named.module)]
        if parent is None:
            return named
        return parent if id(parent.module) in self.have_run else self._caller(parent)


def _is_arithmetic(module: Module) -> bool:
    defining = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return defining.__module__ in _ARITHMETIC and bool(module._parameters)
