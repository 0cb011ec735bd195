"""What `conformance.watch(every=100)` adds to a whole Megatron step with all features on, and what `model=` adds.

Two steps differ by more than the 2% at stake, so the watch's time is taken inside the step that it is part of.
"""

import io
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from unittest import mock

import torch

import conformance
from benchmarks import gpt
from benchmarks.bench import Bench, Readings, Target, Work
from benchmarks.results import TIME
from conformance.compare import Mismatch
from conformance.locate import Glances, Taps, graph
from conformance.training import Job

EVERY = 100
WATCHED, REST = "watched", "the same without the watch's time"
_ROUNDS, _STEPS_WITH_MODEL = 7, 5


class _TimedLock:
    """Stands in for the lock under which a watch does all its work."""

    def __init__(self) -> None:
        self._lock, self._depth, self._since, self.seconds = threading.RLock(), 0, 0.0, 0.0

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1
        if self._depth == 1:
            self._since = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._since
        self._lock.release()


def measure(bench: Bench) -> None:
    gpt.join_world_of_one(bench)
    job = Job(bench.subject, gpt.run_of(bench, gpt.ALL))
    step = gpt.stepping(job).run
    # Each watch prints its table when it ends.
    with redirect_stderr(io.StringIO()):
        if bench.subject.emulated:
            counts = bench.race({WATCHED: Work(lambda: _round(step, 1)), "unwatched": Work(step)}, 1)
            bench.record("The one step that is checked", counts, ["unwatched"], ours=WATCHED)
            with conformance.watch(EVERY, keep=0, model=job.chunks):
                watched = bench.race({WATCHED: Work(step)}, 1)
            counts = {quantity: {**samples, **watched[quantity]} for quantity, samples in counts.items()}
            bench.record("Any other step, with model=", counts, ["unwatched"], ours=WATCHED)
            return
        rounds = [_round(step, 2) for _ in range(1 + (bench.rounds or (1 if bench.tiny else _ROUNDS)))][1:]
        bench.record(f"Mean step at every={EVERY}", _mean(rounds, 1 / EVERY), [REST], Target(1.02), ours=WATCHED)
        bench.record("The one step that is checked", _mean(rounds, 1), [REST], ours=WATCHED)
        _with_model(bench, "Each step, with model=", job)
        # A CPU without bf16 instructions would flatter the watch.
        stock = gpt.run_of(bench, {})
        stock = replace(stock, model=replace(stock.model, dtype=torch.float32))
        _with_model(bench, "The same for stock in fp32", Job(bench.subject, stock))


def _with_model(bench: Bench, case: str, job: Job) -> None:
    step, lock, samples = gpt.stepping(job).run, _TimedLock(), {WATCHED: list[float](), REST: list[float]()}

    def timed(method: Callable[..., object]) -> Callable[..., object]:
        def run(*arguments: object) -> object:
            with lock:
                return method(*arguments)

        return run

    with ExitStack() as stack:
        # The hooks do part of their work outside the lock.
        for owner, name in ((Taps, "_enter"), (Taps, "_leave"), (Glances, "_emit"), (graph._Share, "add")):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        watch = stack.enter_context(conformance.watch(EVERY, keep=0, model=job.chunks))
        step()
        vars(watch._inspector)["lock"] = lock
        for _ in range(bench.rounds or (1 if bench.tiny else _STEPS_WITH_MODEL)):
            started, lock.seconds = time.perf_counter(), 0.0
            step()
            samples[WATCHED].append(time.perf_counter() - started)
            samples[REST].append(samples[WATCHED][-1] - lock.seconds)
    if watch.first_nonfinite or "not looked at" in str(watch):
        raise Mismatch(str(watch))
    bench.record(case, {TIME: samples}, [REST], Target(1.03), ours=WATCHED)


def _round(step: Callable[[], object], steps: int) -> list[tuple[float, float]]:
    """For the first steps of a new watch, of which the first is checked: the seconds of each, and the watch's."""
    times = []
    with conformance.watch(EVERY, keep=0) as watch:
        for _ in range(steps):
            lock = vars(watch._inspector)["lock"] = _TimedLock()
            started = time.perf_counter()
            step()
            times.append((time.perf_counter() - started, lock.seconds))
    if watch.mismatches or not watch.counts["grouped_mlp gradients"].checks:
        raise Mismatch(str(watch))
    return times


def _mean(rounds: list[list[tuple[float, float]]], checked_share: float) -> Readings:
    samples: dict[str, list[float]] = {WATCHED: [], REST: []}
    for checked, between in rounds:
        whole, own = (checked_share * a + (1 - checked_share) * b for a, b in zip(checked, between, strict=True))
        samples[WATCHED].append(whole)
        samples[REST].append(whole - own)
    return {TIME: samples}
