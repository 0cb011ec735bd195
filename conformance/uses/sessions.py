"""A session is a few calls of one operator, each with its options and its way of use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from random import Random
from typing import Any

import torch

from conformance.run.subject import Subject
from conformance.search import search_evenly
from conformance.strategies import LAYOUTS

# The values of each option. A session prints those that are not the first.
Options = Mapping[str, Sequence[Any]]
WRITES = ("copy_", "data.copy_", "data =")


def _axis(plain: Any, share: float, *others: Any) -> Any:
    """`share` of the calls take one of `others`."""
    return field(default=plain, metadata={"share": share, "others": others})


@dataclass(frozen=True, repr=False)
class Way:
    """An axis that cannot apply to a call, such as `backward` under `no_grad`, is passed over."""

    mode: str = _axis("grad", 0.27, "no_grad", "no_grad", "inference_mode", "inference tensors")
    frozen: tuple[str, ...] = ()
    # What surrounds the call, and so decides how its tensors are saved.
    inside: str | None = _axis(
        None, 0.55, *("checkpoint", "copying hooks") * 2, "reentrant", "compacting hooks", "save_on_cpu", "compression"
    )
    # Which inputs are fp32.
    autocast: str | None = _axis(None, 0.2, "all", "all", "weights", "none")
    # How the tensors of earlier calls get this call's values.
    renewal: str = _axis("new", 0.8, "weights kept", "all kept", *WRITES)
    inputs: str = _axis("leaves", 0.45, "parameters", "parameters", "computed", "computed", "views", "tied")
    # What the caller changes in place between forward and backward: "output", or an input's name.
    meddles: str | None = None
    # Which of the waiting calls go backward after this one's forward.
    then: str = _axis("all", 0.55, *("wait",) * 4, "newest first", "together", "oldest", "drop")
    backward: str = _axis("backward", 0.55, "grad", "twice", "twice", "grad twice", "input by input", "tensor hooks")
    upstream: str = _axis("contiguous", 0.45, *LAYOUTS[1:], "one element", "one element", "one row", "one column")
    # The caller writes over the results once it has read them. Otherwise it keeps them to the end.
    overwrites: bool = _axis(False, 0.4, True)

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.departures().items())

    def departures(self) -> dict[str, Any]:
        return {axis.name: value for axis in fields(self) if (value := getattr(self, axis.name)) != axis.default}

    def grad_mode(self) -> AbstractContextManager[Any]:
        return {"grad": nullcontext, "no_grad": torch.no_grad}.get(self.mode, torch.inference_mode)()  # type: ignore[no-any-return]

    @classmethod
    def drawn(cls, random: Random, names: Sequence[str]) -> Way:
        chosen = {
            axis.name: random.choice(axis.metadata["others"])
            for axis in fields(cls)
            if axis.metadata and random.random() < axis.metadata["share"]
        }
        count = random.choice([0, 0, 0, 1, len(names) - 1, *random.choices(range(1, len(names) + 1), k=2)])
        # With nothing to train there is no backward pass, which a lone input would often lack.
        count = 0 if count == len(names) and random.random() < 0.5 else count
        meddles = random.choice([None] * 5 + ["output", *random.choices(names, k=3)])
        return cls(frozen=tuple(sorted(random.sample(names, count))), meddles=meddles, **chosen)


@dataclass(frozen=True, repr=False)
class Step:
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    way: Way = Way()

    def __repr__(self) -> str:
        return f"Step({self.seed}, {self.options}, Way({self.way}))"

    def chosen(self, options: Options) -> dict[str, Any]:
        return {name: self.options.get(name, values[0]) for name, values in options.items()}


Session = tuple[Step, ...]
# More calls in flight than a ring of buffers is likely to have slots.
_PIPELINE_DEPTH = 10


def search_sessions(
    subject: Subject, check: Callable[[Session], object], options: Options, names: Sequence[str], examples: int
) -> None:
    """`names` are the operator's tensor arguments."""
    # Ours is searched twice, on its own kernels and on the portable ones.
    search_evenly(subject, check, partial(_drawn, options, names), _simpler, examples // (1 + subject.is_ours))


def _drawn(options: Options, names: Sequence[str], random: Random, number: int) -> Session:
    """Most sessions wander. Every third is a training loop, and now and then one fills a pipeline."""
    chosen = {name: random.choice(values) for name, values in options.items()}
    way = Way.drawn(random, names)

    def step(way: Way) -> Step:
        return Step(random.randrange(1000), {name: v for name, v in chosen.items() if v != options[name][0]}, way)

    if number % 18 == 2:
        return tuple(step(replace(way, mode="grad", then="wait", meddles=None)) for _ in range(_PIPELINE_DEPTH))
    if number % 3 == 0:
        way = replace(way, then="all", meddles=None, inputs=random.choice(["leaves", "parameters"]))
        return tuple(step(replace(way, renewal=each)) for each in ("new", "data.copy_", random.choice(WRITES)))
    steps = []
    for _ in range(random.randint(3, 5)):
        steps.append(step(way))
        # Few options change at a time, since a stale cache shows only where its key stays the same.
        for name in random.sample(list(options), random.choice([0, 1, 1, 1, 2, 2])):
            chosen[name] = random.choice([value for value in options[name] if value != chosen[name]])
        way = Way.drawn(random, names)
    return tuple(steps)


def _simpler(session: Session) -> Iterator[Session]:
    for index in range(len(session) if len(session) > 1 else 0):
        yield session[:index] + session[index + 1 :]
    for name in sorted({name for step in session for name in step.options}):
        yield tuple(_without(step, name) for step in session)
    for index, step in enumerate(session):
        for name in step.way.departures():
            plainer = replace(step, way=replace(step.way, **{name: getattr(Way(), name)}))
            yield (*session[:index], plainer, *session[index + 1 :])


def _without(step: Step, option: str) -> Step:
    return replace(step, options={name: value for name, value in step.options.items() if name != option})
