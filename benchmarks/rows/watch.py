"""What `conformance.watch(every=100)` adds to a whole Megatron step with all features on.

Two steps differ by more than the 2% at stake, so the watch's time is taken inside the step that it is part of.
"""

import io
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stderr

import conformance
from benchmarks import gpt
from benchmarks.bench import Bench, Readings, Target, Work
from benchmarks.results import TIME
from conformance.compare import Mismatch
from conformance.training import Job

EVERY = 100
WATCHED, REST = "watched", "the same without the watch's time"
_ROUNDS = 7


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
    step = gpt.stepping(Job(bench.subject, gpt.run_of(bench, gpt.ALL))).run
    # Each watch prints its table when it ends.
    with redirect_stderr(io.StringIO()):
        if bench.subject.emulated:
            counts = bench.race({WATCHED: Work(lambda: _round(step, 1)), "unwatched": Work(step)}, 1)
            bench.record("The one step that is checked", counts, ["unwatched"], ours=WATCHED)
            return
        rounds = [_round(step, 2) for _ in range(1 + (bench.rounds or (1 if bench.tiny else _ROUNDS)))][1:]
    bench.record(f"Mean step at every={EVERY}", _mean(rounds, 1 / EVERY), [REST], Target(1.02), ours=WATCHED)
    bench.record("The one step that is checked", _mean(rounds, 1), [REST], ours=WATCHED)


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
