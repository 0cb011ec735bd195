"""What `conformance.record` adds to a whole Megatron step, and the bytes that it keeps of 100.

Two steps differ by about as much as is at stake, so the recorder's time is taken inside the step that it is part of.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

import conformance
from benchmarks import gpt
from benchmarks.bench import Bench, Target, Work, once
from benchmarks.results import SIZE, TIME
from conformance.compare import Mismatch
from conformance.locate import graph, hooks, taps
from conformance.recording.recorder import Recorder
from conformance.training import Job, Run

RECORDED, REST, LIMIT = "recorded", "the same without the recorder's time", "10 MB"
_ROUNDS, _STEPS = 5, 100
# All of its work happens inside these.
_ENTRANCES = (
    (hooks.Hook, "__call__"),
    (taps.Taps, "_emit"),
    (graph._Share, "add"),
    (Recorder, "before_update"),
    (Recorder, "after_update"),
)


def measure(bench: Bench) -> None:
    gpt.join_world_of_one(bench)
    stock = gpt.run_of(bench, {})
    runs = {"All features": gpt.run_of(bench, gpt.ALL), "Stock": stock}
    if not bench.subject.emulated:
        runs["Stock in fp32"] = replace(stock, model=replace(stock.model, dtype=torch.float32))
    for name, run in runs.items():
        (_count if bench.subject.emulated else _time)(bench, name, Job(bench.subject, run))
    if not bench.subject.emulated:
        _size(bench, stock)


def _time(bench: Bench, name: str, job: Job) -> None:
    step, clock = gpt.stepping(job).run, _Clock()
    samples: dict[str, list[float]] = {RECORDED: [], REST: []}
    with clock.running(), _recording(job):
        step()
        for _ in range(bench.rounds or (1 if bench.tiny else _ROUNDS)):
            clock.seconds, started = 0.0, time.process_time()
            step()
            samples[RECORDED].append(time.process_time() - started)
            samples[REST].append(samples[RECORDED][-1] - clock.seconds)
    bench.record(name, {TIME: samples}, [REST], Target(1.1), ours=RECORDED)


def _count(bench: Bench, name: str, job: Job) -> None:
    step = gpt.stepping(job).run
    counts = bench.race({"unrecorded": Work(step)}, 1)
    with _recording(job):
        for quantity, samples in bench.race({RECORDED: Work(step)}, 1).items():
            counts[quantity] |= samples
    bench.record(name, counts, ["unrecorded"], ours=RECORDED)


def _size(bench: Bench, run: Run) -> None:
    """A fingerprint's size does not depend on its tensor's, once that has 128 rows."""
    narrow = replace(run.model, hidden=32, ffn=128, vocabulary=256, sequence=128, dtype=torch.float32)
    job, steps = Job(bench.subject, run if bench.tiny else replace(run, model=narrow)), 2 if bench.tiny else _STEPS
    with _recording(job) as recorder:
        for batch in range(steps):
            job.train(batch)
        recorder.stop()
        sizes = once(SIZE, {RECORDED: recorder.path.stat().st_size, LIMIT: 10**7})
    bench.record(f"{steps} steps of stock's modules, at a smaller width", sizes, [LIMIT], Target(1), ours=RECORDED)


@contextmanager
def _recording(job: Job) -> Iterator[Recorder]:
    with tempfile.TemporaryDirectory() as folder, conformance.record(job.chunks, folder) as recorder:
        yield recorder
    if recorder.failed:
        raise Mismatch("the recording stopped early")


class _Clock:
    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, name in _ENTRANCES:
                stack.enter_context(mock.patch.object(kind, name, self._timed(getattr(kind, name))))
            yield

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: object) -> object:
            self._depth, started = self._depth + 1, time.thread_time()
            try:
                return method(*arguments)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.thread_time() - started

        return run
