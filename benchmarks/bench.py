"""What a row measures with: contenders take turns, and their readings become figures."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.results import LAUNCHES, OURS, SYNCS, TIME, Figure
from conformance import emulator
from conformance.compare import Mismatch
from conformance.run.subject import Subject

# By quantity and contender, a sample for each round.
Readings = dict[str, dict[str, list[float]]]

_BUSY_NOTE = "Other work took more than a tenth of the core, so these times are not sound."


class Target(NamedTuple):
    at_most: float | None = None
    as_speedup: bool = False


NO_TARGET, SPEEDUP = Target(), Target(as_speedup=True)


def times_as_fast(factor: float) -> Target:
    return Target(1 / factor, as_speedup=True)


@dataclass(frozen=True)
class Work:
    """What one contender does in a round. `prepare` is not measured."""

    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None


@dataclass
class Bench:
    subject: Subject
    threads: int
    tiny: bool
    # None leaves it to the row.
    rounds: int | None
    # Those that the process may use. On the CPU it is confined to the first `threads` of them.
    cores: list[int]
    # The kind of device for which the row's targets of time are set.
    timed_on: str = "cpu"
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def device(self) -> torch.device:
        return self.subject.device

    def random(self, *shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        # One host thread would take minutes over a card's sizes.
        source = self.device if self.device.type == "cuda" else "cpu"
        return torch.empty(shape, dtype=dtype, device=source).normal_(std=scale).to(self.device)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_rate(self, text: str, readings: Readings, name: str, amount: float, unit: str) -> None:
        """Says what a ceiling reached, if it was timed."""
        if TIME in readings:
            self.note(f"{text} {amount / median(readings[TIME][name]):.4g} {unit}.")

    def race(
        self, works: Mapping[str, Work], rounds: int, *, warm: bool = False, ranks: bool = False, burst: int = 1
    ) -> Readings:
        """Times each contender once a round, after one round that does not count unless they are `warm` already.

        Emulated time means nothing, so there launches and synchronizations are counted instead. With `ranks`, every
        rank calls this, and a turn lasts until the slowest has finished. A turn of a `burst` of calls counts as their
        mean: the host then runs ahead of a card, as in training.
        """
        for work in () if warm else works.values():
            work.prepare()
            work.run()
        if self.subject.emulated:
            return _counts(works)
        names, seconds = list(works), defaultdict(list)
        # A full collection would charge one contender for the objects of all.
        gc.collect()
        gc.freeze()
        started, used = time.perf_counter(), time.process_time()
        for number in range(self.rounds or (2 if self.tiny else rounds)):
            for name in turns(names, number):
                works[name].prepare()
                seconds[name].append(self._seconds(works[name].run, ranks, 1 if self.tiny else burst))
        share_of_core = (time.process_time() - used) / (time.perf_counter() - started)
        gc.unfreeze()
        if self.device.type == "cpu" and not ranks and share_of_core < 0.9:
            self.note(_BUSY_NOTE)
        return {TIME: {name: seconds[name] for name in names}}

    def record(
        self, case: str, readings: Readings, peers: Sequence[str], target: Target = NO_TARGET, ours: str = OURS
    ) -> None:
        """Targets are set for the full size, and those of time for a card or for one CPU thread."""
        is_timed_here = self.device.type == self.timed_on and (self.timed_on != "cpu" or self.threads == 1)
        for quantity, samples in readings.items():
            is_count = quantity in (LAUNCHES, SYNCS)
            applies = not (self.tiny or is_count or (quantity == TIME and not is_timed_here))
            at_most, as_speedup = target.at_most if applies else None, target.as_speedup and quantity == TIME
            self.figures.append(Figure(case, quantity, samples, ours, list(peers), at_most, as_speedup))

    def _seconds(self, run: Callable[[], object], ranks: bool, burst: int) -> float:
        self._wait(ranks)
        started = time.perf_counter()
        for _ in range(burst):
            run()
        self._wait(ranks)
        return (time.perf_counter() - started) / burst

    def _wait(self, ranks: bool) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()
        if ranks:
            dist.barrier()


def turns(names: list[str], number: int) -> list[str]:
    """The order of a round. It changes, so that nobody always inherits the caches of the same contender."""
    shift = number // 2 % len(names)
    order = names[shift:] + names[:shift]
    return order[:1] + order[:0:-1] if number % 2 else order


def once(quantity: str, values: Mapping[str, float]) -> Readings:
    """Readings of something that does not vary from round to round."""
    return {quantity: {name: [value] for name, value in values.items()}}


def only(readings: Readings, *names: str) -> Readings:
    return {quantity: {name: samples[name] for name in names} for quantity, samples in readings.items()}


def assert_agrees(what: str, actual: Tensor, expected: Tensor, within: float) -> None:
    """Shows that two contenders do the same work: their RMS difference is `within` that share of the RMS value.

    How accurate ours is, is for the gate to judge.
    """
    if actual.shape != expected.shape:
        raise Mismatch(f"{what} has the shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.detach().float(), expected.detach().to(actual.device).float()
    share = (actual - expected).square().mean().sqrt() / expected.square().mean().sqrt()
    if not share <= within:
        raise Mismatch(f"{what} differs by {share:.3g} of its size, and may by {within:.3g}")


def _counts(works: Mapping[str, Work]) -> Readings:
    readings: Readings = {LAUNCHES: {}, SYNCS: {}}
    for name, work in works.items():
        work.prepare()
        with emulator.measure() as measured:
            work.run()
        readings[LAUNCHES][name], readings[SYNCS][name] = [measured.launches], [measured.host_syncs]
    return readings
