"""One call of a differentiable operator, and what its results must be in any way of use."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from conformance.bounds import Bounded
from conformance.compare import Mismatch, assert_identical, assert_within
from conformance.differentiate import Results, differentiate, poisoned_memory
from conformance.run.subject import Subject
from conformance.strategies import lay_out
from conformance.uses.sessions import Step


@dataclass(frozen=True)
class Call:
    """`function(**inputs)`, with its tensors on the host. The first input is an activation."""

    function: Callable[..., Tensor]
    inputs: Mapping[str, Tensor | None]
    upstream: Tensor
    # From the inputs and an upstream gradient. Without it, only bits are compared.
    bounds: Callable[[Mapping[str, Any], Tensor], Mapping[str, Bounded]] | None = None
    weights: Collection[str] = ()
    # The inputs that get no gradient, those of them that stay on the host, and those that backward may not read.
    constants: Collection[str] = ()
    on_host: Collection[str] = ()
    reusable: Collection[str] = ()
    # The inputs that autocast narrows. If there are none, autocast changes no bit.
    narrowed: Collection[str] = ()
    # Backward may read the output, so that changing it in place is an error.
    keeps_output: bool = False
    random: bool = False
    # What gives the same bits in a plain call, if not `function` itself.
    plain: Callable[..., Tensor] | None = None


@dataclass
class Record:
    """A call as it was made. It holds copies on the host, and nothing that the operator has seen."""

    subject: Subject
    step: Step
    call: Call
    given: dict[str, Tensor]
    frozen: list[str]
    output_dtype: torch.dtype = torch.float32
    _plain: dict[int, Results] = field(default_factory=dict)
    _bounds: dict[int, Mapping[str, Bounded]] = field(default_factory=dict)

    @property
    def narrow(self) -> torch.dtype:
        return torch.float16 if self.call.upstream.dtype == torch.float16 else torch.bfloat16

    def autocast(self) -> AbstractContextManager[Any]:
        # With the cache, the gradients of a weight's several uses add up in 16 bits only if it is a leaf.
        device = self.subject.device.type
        return torch.autocast(device, self.narrow, cache_enabled=False) if self.step.way.autocast else nullcontext()

    def seed(self) -> None:
        if self.call.random:
            torch.manual_seed(self.step.seed)

    def upstream(self, turn: int) -> Tensor:
        """Each backward pass through the call has other values."""
        values = (self.call.upstream.flip(-1) * -0.5 if turn else self.call.upstream).to(self.output_dtype)
        whole, first, axes = slice(None), slice(1), values.dim()
        repeated = {
            "one element": (first,) * axes,
            "one row": (first,) * (axes - 1),
            "one column": (*(whole,) * (axes - 1), first),
        }
        if (layout := self.step.way.upstream) in repeated:
            return values[repeated[layout]].clone().expand(values.shape)
        return lay_out(values, layout)

    def plain(self, turn: int) -> Results:
        """The results of one call on new tensors, with nothing around it. The first are held to the formula."""
        if turn not in self._plain:
            hosted = {name: self.given[name].clone() for name in self.call.on_host if name in self.given}

            def function(**inputs: Tensor) -> Tensor:
                self.seed()
                with self.autocast() if self.call.narrowed else nullcontext():
                    return (self.call.plain or self.call.function)(**{**inputs, **hosted})

            inputs = {**self.call.inputs, **self.given}
            with poisoned_memory():
                results = differentiate(function, inputs, self.upstream(turn), self.subject.device, frozen=self.frozen)
            for name, result in results.items() if self.call.bounds and not turn else ():
                dtype = self.output_dtype if name == "output" else self.given[name.removesuffix(".grad")].dtype
                bound = self.bounds(turn)[name]
                assert_within(f"{name} of a plain call after the session", result, bound.value, bound, dtype)
            self._plain[turn] = results
        return self._plain[turn]

    def bounds(self, turn: int) -> Mapping[str, Bounded]:
        assert self.call.bounds
        if turn not in self._bounds:
            upstream, given = self.upstream(turn), dict(self.given)
            if narrows := self.step.way.autocast and self.call.narrowed:
                upstream = upstream.to(self.narrow)
                given.update({name: given[name].to(self.narrow) for name in self.call.narrowed if name in given})
            bounds = self.call.bounds({**self.call.inputs, **given}, upstream)
            if narrows and not self.subject.is_ours:
                bounds = {name: _with_narrowed_partial_sums(bound) for name, bound in bounds.items()}
            self._bounds[turn] = bounds
        return self._bounds[turn]


def _with_narrowed_partial_sums(bound: Bounded) -> Bounded:
    """Autocast rounds the tiles of a kernel written in torch operators, so a sum that cancels errs as the others do."""
    return Bounded(bound.value, bound.error + bound.error.max()) if bound.error.numel() else bound


@dataclass(frozen=True)
class Claim:
    """`seen` is the sum of `terms`, each a call's result by its name, and of what a `.grad` held `before`."""

    label: str
    seen: Tensor | None
    terms: Sequence[tuple[Record, str]]
    turn: int = 0
    before: Tensor | None = None
    # False where another kernel, or another order of a sum, is as right.
    same_bits: bool = True

    def judge(self) -> None:
        if self.seen is None:
            raise Mismatch(f"{self.label} is missing")
        if self.same_bits and len(self.terms) == 1:
            ((record, name),) = self.terms
            expected = record.plain(self.turn)[name]
            assert expected is not None, f"a plain call gives no {name}"
            expected = expected if self.before is None else self.before + expected
            # Adding zero gives every zero the same sign.
            assert_identical(f"{self.label}, against a plain call", self.seen + 0, expected + 0, any_nan=True)
        elif all(record.call.bounds for record, _ in self.terms):
            parts = [record.bounds(self.turn)[name] for record, name in self.terms]
            parts += [] if self.before is None else [Bounded.exact(self.before)]
            total = reduce(add, (part.rounded(self.seen.dtype, len(parts) - 1) for part in parts))
            assert_within(self.label, self.seen, total.value, total, self.seen.dtype)
