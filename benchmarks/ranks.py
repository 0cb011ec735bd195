"""Lets a row measure on several ranks, which come from the gate's pool."""

from collections.abc import Callable
from contextlib import closing

from benchmarks import machine
from benchmarks.bench import Bench
from conformance.ranks import RankPool, Ranks
from conformance.ranks.hosts import ThisHost
from conformance.run.subject import Subject

_SECONDS = 900


def on_ranks(bench: Bench, count: int, measure: Callable[[Bench], None]) -> None:
    """Calls the module-level `measure` on `count` ranks of one thread each, and keeps what the first records."""
    hosts = ThisHost(bench.subject.settings)
    if hosts.capacity < count:
        bench.note(f"Parameter sync needs {count} cards, and there are only {hosts.capacity}.")
        return
    with closing(RankPool(hosts)) as pool:
        first, *_ = Ranks(pool, count, bench.subject).run(_on_rank, bench, measure, seconds=_SECONDS)
    bench.figures, bench.notes = first.figures, first.notes
    if bench.device.type == "cpu":
        bench.note(f"The {count} ranks share {len(bench.cores)} CPUs, and talk through gloo on loopback.")


def _on_rank(_: Subject, bench: Bench, measure: Callable[[Bench], None]) -> Bench:
    machine.confine_to(bench.cores)
    measure(bench)
    return bench
